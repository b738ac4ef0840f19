//! The `digestfs` command.

fn main() -> std::process::ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    use_built_in_name_services();
    digestfs::cli::main()
}

/// A static glibc would load the modules that the image's nsswitch.conf names, which are another glibc's, and crash.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
fn use_built_in_name_services() {
    unsafe extern "C" {
        fn __nss_configure_lookup(
            database: *const libc::c_char,
            services: *const libc::c_char,
        ) -> libc::c_int;
    }
    let files = [c"passwd", c"group", c"initgroups"].map(|database| (database, c"files"));
    for (database, services) in files.into_iter().chain([(c"hosts", c"files dns")]) {
        // SAFETY: both are C strings that last, and there is no other thread yet.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}
