//! No bytes make the decoder of `Directory` messages panic, and what it accepts is canonical and
//! has only names that stay inside their directory.

#![no_main]
#![allow(dead_code, unused_imports, reason = "only the decoder is used")]

// The decoder is private to the library, so its source is compiled in here.
#[path = "../../src/digest.rs"]
mod digest;
#[path = "../../src/error.rs"]
mod error;
#[path = "../../src/id.rs"]
mod id;
#[path = "../../src/tree/message.rs"]
mod message;
#[path = "../../src/tree/properties.rs"]
mod properties;

use message::Directory;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(directory) = Directory::decode(bytes.to_vec()) else { return };
    let encoded = Directory::encode(directory.entries().collect(), directory.properties);
    assert_eq!(encoded.unwrap(), bytes);
    assert!(directory.entries().is_sorted_by(|a, b| a.name < b.name));
    for entry in directory.entries() {
        assert!(!matches!(&*entry.name, "" | "." | "..") && !entry.name.contains(['/', '\0']));
        assert_eq!(directory.find(entry.name.as_bytes()), Some(entry.clone()));
    }
});
