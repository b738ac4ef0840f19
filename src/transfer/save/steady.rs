//! Reading a file so that its time belongs to its bytes, though a job may be writing to it.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread;
use std::time::{Duration, SystemTime};

use rustix::fs::{SeekFrom, seek};

use crate::error::{Context, Result, err};
use crate::seam;
use crate::transfer::import::open_member;
use crate::transfer::scan::{is_gone, warn_gone};
use crate::tree::Time;

const MOST_TRIES: u32 = 8;
/// Within one tick of the kernel's clock, a second write may leave the times as the first has set them.
const TICK: Duration = Duration::from_millis(12);
/// A write sets the times first, and may then take this long.
const LONGEST_WRITE: Duration = Duration::from_secs(10);

/// Has `read` take the file, whose size it is told, until the file was the same before and after. `None`
/// if it has vanished.
pub(super) fn read_steady<T>(
    path: &Path,
    mut read: impl FnMut(&File, u64) -> Result<T>,
) -> Result<Option<(T, Metadata)>> {
    let about = |error: crate::Error| error.about(format_args!("{path:?}"));
    for attempt in 0..MOST_TRIES {
        let (file, before) = match open_member(path) {
            Err(error) if is_gone(&error) => {
                warn_gone(path);
                return Ok(None);
            }
            opened => opened.map_err(about)?,
        };
        let_writes_end(&file, &before);
        seam::reach("member-opened");
        let value = read(&file, before.len()).map_err(about)?;
        if version(&file.metadata().cannot(|| format!("stat {path:?}"))?) == version(&before) {
            return Ok(Some((value, before)));
        }
        thread::sleep(TICK * attempt.pow(2));
    }
    Err(err!(
        Io,
        "{path:?} keeps changing while it is read; stop its writer, or leave it out with --exclude"
    ))
}

fn changed(meta: &Metadata) -> Time {
    Time::new(meta.ctime(), meta.ctime_nsec() as u32)
}

fn version(meta: &Metadata) -> (u64, Time, Time) {
    (meta.len(), Time::of(meta), changed(meta))
}

/// After this, any write to the file shows in its times.
fn let_writes_end(file: &File, meta: &Metadata) {
    let Ok(age) = SystemTime::from(changed(meta)).elapsed() else { return };
    if age < TICK {
        thread::sleep(TICK - age);
    }
    // On ext4 a read does not wait for a write in progress, but a search for data does.
    if age < LONGEST_WRITE && seek(file, SeekFrom::Data(0)).is_ok() {
        let _ = seek(file, SeekFrom::Start(0));
    }
}
