//! Stacking the image and the store's objects into one mount, and saying why that fails.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::thread;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, fstat, openat2};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags,
    fsconfig_create, fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, mount_change,
    move_mount,
};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::image::{GAP_LAYER, TREE_LAYER};
use super::loop_device;
use crate::error::{Context, Error, Result, err};
use crate::failpoint;
use crate::store::VOLUMES;

pub(crate) struct Settings {
    /// What the mount table shows as the source: the store's path.
    pub source: String,
    pub no_exec: bool,
    /// SELinux options, such as `context=LABEL`.
    pub labels: Vec<String>,
    /// The name of its directory in the store, if it is writable.
    pub volume: Option<OsString>,
}

pub(super) const UPPER: &str = "upper";
pub(super) const WORK: &str = "work";

/// Fails for what can be told before a tree is fetched.
pub(crate) fn check_support() -> Result<()> {
    ["erofs", "overlay"].into_iter().try_for_each(|name| {
        fsopen(name, FsOpenFlags::FSOPEN_CLOEXEC)
            .map(drop)
            .map_err(|cause| explain(name, cause.into()))
    })
}

fn explain(filesystem: &str, cause: io::Error) -> Error {
    match Errno::from_io_error(&cause) {
        Some(Errno::PERM | Errno::ACCESS) => {
            err!(Denied, "this needs root, outside any user namespace, and the right to mount")
        }
        Some(Errno::NODEV) => {
            err!(Invalid, "this needs the kernel's module {filesystem}; load it with modprobe")
        }
        Some(Errno::INVAL | Errno::NOSYS) => err!(
            Invalid,
            "{filesystem} refuses the layers: this needs Linux 6.5, and a store that is not on an overlay itself"
        ),
        _ => err!(Io, "cannot mount {filesystem}: {cause}"),
    }
}

/// A detached mount of the tree in `image`, which keeps `mount_root` open.
pub(super) fn make(
    image: &File,
    mount_root: &File,
    objects: BorrowedFd,
    settings: &Settings,
) -> Result<OwnedFd> {
    let erofs = match mount_image(image, mount_root) {
        // Before Linux 6.12, and on some filesystems, it reads only devices.
        Err(cause) if cause.raw_os_error() == Some(libc::ENOTBLK) => {
            let attach = |file| loop_device::attach(file).cannot(|| "set up a loop device");
            mount_image(&attach(image)?, &attach(mount_root)?)
        }
        mounted => mounted,
    };
    let erofs = erofs.map_err(|cause| explain("erofs", cause))?;
    let stack = || stack(erofs.as_fd(), objects, settings);
    let stacked = thread::scope(|scope| {
        thread::Builder::new()
            .spawn_scoped(scope, stack)?
            .join()
            .unwrap_or(Err(io::ErrorKind::Other.into()))
    });
    stacked.map_err(|cause| explain("overlay", cause))
}

fn path_of(file: impl AsFd) -> String {
    format!("/proc/thread-self/fd/{}", file.as_fd().as_raw_fd())
}

/// The mount root is the image's second device.
fn mount_image(image: &File, mount_root: &File) -> io::Result<OwnedFd> {
    if failpoint::is_set("no-file-images") && image.metadata()?.is_file() {
        return Err(Errno::NOTBLK.into());
    }
    let context = fsopen("erofs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_flag(&context, "ro")?;
    fsconfig_set_string(&context, "source", path_of(image))?;
    fsconfig_set_string(&context, "device", path_of(mount_root))?;
    fsconfig_create(&context)?;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)?)
}

/// From the directory of the objects. The store's owner must not be able to put another in its place.
fn open_volume(name: &OsStr) -> io::Result<OwnedFd> {
    let (path, flags) = (
        Path::new("..").join(VOLUMES).join(name),
        OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
    );
    let volume = openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
    if fstat(&volume)?.st_uid == 0 { Ok(volume) } else { Err(Errno::PERM.into()) }
}

/// overlayfs takes only layers that are in its maker's namespace, and nobody may see the bare image, whose
/// files are all zeros. So this takes its thread to a namespace that ends with it, where any
/// directory will do as the image's mount point.
fn stack(erofs: BorrowedFd, objects: BorrowedFd, settings: &Settings) -> io::Result<OwnedFd> {
    // SAFETY: the table of descriptors stays shared.
    let unshare = |flags| unsafe { unshare_unsafe(flags) };
    unshare(UnshareFlags::FS)?;
    // A working directory comes along into the new namespace, which a descriptor does not.
    rustix::process::fchdir(objects)?;
    unshare(UnshareFlags::NEWNS)?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let volume = settings.volume.as_deref().map(open_volume).transpose()?;
    move_mount(erofs, "", CWD, "/dev", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;

    let (image, context) = (path_of(erofs), fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC)?);
    let layers = format!("{image}/{TREE_LAYER}::/proc/thread-self/cwd::{image}/{GAP_LAYER}");
    // The kernel takes no longer value.
    let source = &settings.source[..settings.source.floor_char_boundary(255)];
    let labels = settings.labels.iter().filter_map(|option| option.split_once('='));
    let options =
        [("source", source), ("metacopy", "on"), ("redirect_dir", "on"), ("lowerdir", &layers)];
    for (name, value) in
        options.into_iter().chain(labels.map(|(name, label)| (name, label.trim_matches('"'))))
    {
        fsconfig_set_string(&context, name, value)?;
    }
    if let Some(volume) = &volume {
        let [upper, work] = [UPPER, WORK].map(|name| format!("{}/{name}", path_of(volume)));
        // With `xino`, all of it has one device number, as a plain directory has.
        for (name, value) in
            [("upperdir", &*upper), ("workdir", &work), ("index", "off"), ("xino", "on")]
        {
            fsconfig_set_string(&context, name, value)?;
        }
    }
    // A volume's changes end with the next crash in any case, so nothing syncs them.
    fsconfig_set_flag(&context, if volume.is_some() { "volatile" } else { "ro" })?;
    fsconfig_create(&context)?;
    let mut attributes = MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOATIME;
    attributes.set(MountAttrFlags::MOUNT_ATTR_RDONLY, volume.is_none());
    attributes.set(MountAttrFlags::MOUNT_ATTR_NOEXEC, settings.no_exec);
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}
