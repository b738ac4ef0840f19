//! Putting parts together.

/// Makes a part, and gives it the other parts that it may use.
macro_rules! wire {
    ($part:ident: $($needed:expr),*) => {
        std::sync::Arc::new($part::new($($needed.clone()),*))
    };
}
pub(crate) use wire;
