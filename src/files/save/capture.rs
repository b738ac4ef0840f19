//! Reading a job's paths into packs. Each file is read once at most, unless it changes meanwhile or the
//! cache is nearly too small.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::time::Duration;

use fastcdc::v2020::FastCDC;

use super::git::Listing;
use super::index::Content;
use super::lock::{Turn, lock_checkout};
use super::packer::{GRAIN, Packer, flatten};
use super::paths::{Target, nested};
use super::sources::Sources;
use super::{Exclusions, Index, Selection, Volumes, read_object, stage, upper};
use crate::digest::{Blob, Digest};
use crate::error::{Context, Result, err};
use crate::files::disk::{self, Stat};
use crate::files::scan::Scan;
use crate::files::tree_builder::{Member, TreeBuilder};
use crate::files::{Sink, Source};
use crate::names::SaveKey;
use crate::pack::{ALONE, Input, MAX_UNPACKED, Manifest, Pack, Packed, SavedPath, Version, divide};
use crate::progress::Progress;
use crate::store::BLOCK;
use crate::tree::{FlatTree, Properties, Time};
use crate::{clock, failpoint, parallel};

/// Each has up to two packs in memory.
const MAX_THREADS: usize = 8;
/// What a file weighs beyond its bytes.
const FILE_WEIGHT: u64 = 512;

/// A save that is stored, and has no key yet.
pub(crate) struct Captured {
    pub digest: Digest,
    pub manifest: Manifest,
}

pub(crate) struct Capture<'a> {
    pub sink: &'a dyn Sink,
    pub source: &'a dyn Source,
    /// Fails unless so many more bytes can be made to fit. It evicts nothing.
    pub check_space: &'a (dyn Fn(u64) -> Result<()> + Sync),
    pub selection: &'a Selection,
    pub exclusions: &'a Exclusions,
    pub index: &'a Index,
    /// Saves whose packs this one may share, the likeliest first.
    pub earlier: &'a [Manifest],
    /// It is told of each part that those did not have.
    pub on_stored: &'a (dyn Fn(Blob) + Sync),
    /// With these, a path that is a volume is read from its layers.
    pub volumes: Option<&'a dyn Volumes>,
    pub progress: &'a dyn Progress,
}

struct Scanned {
    root: TreeBuilder,
    paths: Vec<SavedPath>,
    /// The root's entries that are volumes, and the bindings that their trees mention.
    mounted: Vec<String>,
    mentions: u8,
    /// They keep the volumes from being unmounted, which would take their changes away.
    _mounts: Vec<OwnedFd>,
}

/// Some files that go into the same packs, each with a hash of its place.
type Group<'a> = &'a [(u64, Member<'a>)];

impl Capture<'_> {
    /// The save gets the second of `keys` if it is bound to this checkout's path.
    pub fn run(
        &self,
        keys: [&SaveKey; 2],
        ttl: Option<Duration>,
        inputs: Vec<Input>,
    ) -> Result<Captured> {
        let Self { selection, index, .. } = *self;
        let _turn = lock_checkout(&selection.workspace, Turn::Save)?;
        let targets = selection.targets(self.exclusions);
        let inodes = || {
            Vec::from_iter(
                targets
                    .iter()
                    .map(|it| Some(Stat::of(&it.real).ok()?.filter(Stat::is_dir)?.inode())),
            )
        };
        let before = inodes();
        let Scanned { root: tree_builder, paths, mounted, mentions, _mounts } =
            self.scan(&targets)?;
        let volumes = self.volumes.filter(|_| !mounted.is_empty());
        failpoint::reach("paths-scanned");
        let members = tree_builder.files();
        let (packer, mentions) = (
            Packer::new(self.sink, self.source, self.earlier, self.on_stored),
            AtomicU8::new(mentions),
        );
        let files = self.pack_files(&packer, volumes, &members, &mentions)?;
        if let Some((target, _)) =
            targets.iter().zip(before.iter().zip(inodes())).find(|(_, (then, now))| *then != now)
        {
            return Err(err!(Io, "{:?} was moved while it was read; try again", target.typed));
        }
        let (links, mut mentions) = (hard_links(&members), mentions.into_inner());
        tree_builder.symlinks(&mut |target| mentions |= index.mentions(target.as_bytes()));

        // After the files, so that no output is from a later source than the one that is recorded.
        let listing = if selection.sources.is_empty() {
            Listing::default()
        } else {
            Listing::of(&selection.workspace)
        };
        let sources = Sources::new(selection, &listing, index, targets.iter());
        let named = sources.named()?;
        let times = members.into_iter().filter_map(|(_, member)| match member {
            Member::Unread(file) => Some(file.stat.version.modified),
            Member::Stored(_, properties) => properties.modified,
        });
        let ignored = sources.record_ignored(
            &named,
            times.max().unwrap_or(Time::THE_DAY),
            self.exclusions,
        )?;
        let sources = (!named.is_empty())
            .then(|| packer.pack_messages(&flatten(sources.record(&named)?)?))
            .transpose()?;

        let bound = index.mentioned(mentions);
        let flat_tree = flatten(tree_builder)?;
        let (tree, saved) = (packer.pack_messages(&flat_tree)?, clock::now());
        let manifest = Manifest {
            format: Version::First,
            key: keys[usize::from(!bound.is_empty())].clone(),
            saved,
            expires: ttl.map(|ttl| saved + ttl),
            paths,
            tree,
            files,
            sources,
            source_places: named.iter().map(|top| selection.workspace.place(top)).collect(),
            ignored,
            exclude: self.exclusions.patterns.clone(),
            links,
            bound,
            inputs,
        };
        let digest = packer.store(&manifest.encode()?)?.digest;
        if let Some(volumes) = volumes {
            let tops = Vec::from_iter(
                mounted.iter().filter_map(|name| flat_tree.child(FlatTree::ROOT, name)),
            );
            let read = |part: Blob| read_object(self.source, part.digest, part.size);
            if let Err(error) = volumes
                .unpack(Packed { tree: &flat_tree, files: &manifest.files, read: &read }, &tops)
            {
                log::warn!("the next volume of this save will have to unpack it: {error}");
            }
        }
        Ok(Captured { digest, manifest })
    }

    /// The root of the tree has an entry for each path that exists, called as the path is if that is free.
    fn scan(&self, targets: &[Target]) -> Result<Scanned> {
        let (mut mounted, mut mounts, mut mentions) = (Vec::new(), Vec::new(), 0);
        let (scan, mut saved, mut taken) = (Scan::lenient(), Vec::new(), HashMap::new());
        let mut root = TreeBuilder { properties: Properties::OF_SAVE, ..TreeBuilder::default() };
        for (target, is_nested) in targets.iter().zip(nested(targets.iter())) {
            let Target { typed, real, .. } = target;
            target.check_way()?;
            let is_unfinished = AtomicBool::new(stage::is_unfinished(real));
            let stat = Stat::of(real)?.filter(|_| !is_nested);
            let lost_and_found =
                stat.filter(|it| it.is_mount_point).map(|_| real.join("lost+found"));
            let leaves_out = |path: &Path| {
                let is_stage = path.file_name().is_some_and(stage::is_stage);
                if is_stage && stage::is_marked(path) {
                    is_unfinished.store(true, Ordering::Relaxed);
                }
                is_stage
                    || self.selection.is_cache(path)
                    || lost_and_found.as_deref() == Some(path)
                    || self.exclusions.has((typed, real), path)
            };
            let volumes = self.volumes.filter(|_| stat.is_some_and(|it| it.is_mount_point));
            let layers = volumes.map(|volumes| {
                mounts.push(disk::open_directory(real).cannot(|| format!("open {typed:?}"))?);
                volumes.find(Stat::of_open(&mounts[mounts.len() - 1])?.inode())
            });
            let layers = layers
                .transpose()
                .inspect_err(|error| log::warn!("reading all of {typed:?}: {error}"));
            let layers = layers.unwrap_or_default().flatten();
            let node = match &layers {
                Some(layers) => layers.scan(real, &scan, &leaves_out)?,
                None => {
                    stat.map(|stat| scan.node((real, &stat), 1, &leaves_out)).transpose()?.flatten()
                }
            };
            if is_unfinished.into_inner() {
                return Err(target.unfinished());
            }
            if (stat.is_none() || layers.is_some() && node.is_none()) && !is_nested {
                log::warn!("skipping {typed:?}, which is missing");
            }
            let name = target.last_component();
            let entry = node.map(|node| {
                let entry = free_name(&root, &name, &mut taken);
                root.entries.insert(entry.as_str().into(), node);
                entry
            });
            if let Some(layers) = layers {
                mounted.extend(entry.clone());
                layers
                    .view
                    .bound
                    .iter()
                    .for_each(|path| mentions |= self.index.mentions(path.as_bytes()));
            }
            let place = Some(self.selection.workspace.place(&target.path));
            let typed = (!self.exclusions.patterns.is_empty())
                .then(|| typed.to_string_lossy().into_owned());
            saved.push(SavedPath { name, entry, place, typed, is_nested });
        }
        if root.entries.is_empty() {
            return Err(err!(
                Invalid,
                "there is nothing to save; check the paths and the working directory"
            ));
        }
        Ok(Scanned { root, paths: saved, mounted, mentions, _mounts: mounts })
    }

    fn pack_files(
        &self,
        packer: &Packer<'_>,
        volumes: Option<&dyn Volumes>,
        files: Group<'_>,
        mentions: &AtomicU8,
    ) -> Result<Vec<Pack>> {
        self.progress.expect(files.len() as u64);
        let weight = |member: &Member<'_>| match member {
            Member::Unread(file) => file.stat.version.size.saturating_add(FILE_WEIGHT),
            Member::Stored(blob, _) => blob.size.saturating_add(FILE_WEIGHT),
        };
        let groups = divide(files, GRAIN, |(place, file)| (*place, weight(file)));
        // More than the cores, since each also waits for the disk.
        let threads = MAX_THREADS.min(2 * parallel::cores());
        let known = parallel::map(threads, &groups, |group| Ok(self.known(group)))?;
        let all =
            || Vec::from_iter(known.iter().flatten().flat_map(|(_, packs)| packs).map(Pack::blob));
        let lacking = volumes.map(|volumes| volumes.keep(&all())).transpose()?;
        let keep = |pack: &Pack| {
            lacking
                .as_ref()
                .map_or_else(|| packer.keep(pack.digest), |it| Ok(!it.contains(&pack.blob())))
        };
        let mut packs = parallel::map(threads, groups.iter().zip(known), |(group, known)| {
            let Some((contents, packs)) = known else { return Ok(None) };
            for pack in &packs {
                if !keep(pack)? {
                    return Ok(None);
                }
            }
            group
                .iter()
                .zip(contents)
                .for_each(|(&(_, file), it)| self.record(file, it, None, mentions));
            Ok(Some(packs))
        })?;
        let rest =
            Vec::from_iter(groups.iter().zip(&mut packs).filter(|(_, packs)| packs.is_none()));
        let sizes = rest.iter().flat_map(|(group, _)| group.iter().map(|(_, file)| weight(file)));
        let at_most = sizes.fold(4 * BLOCK * (rest.len() as u64 + 2), u64::saturating_add);
        // Whether it fits is known only once it is compressed, and finding that out must not empty the cache.
        if (self.check_space)(at_most).is_err() {
            let trial = packer.trial(self.check_space);
            parallel::for_each(threads, &rest, |(group, _)| {
                self.pack_group(&trial, group, |_, _, _| ()).map(drop)
            })?;
            trial.end_trial()?;
        }
        parallel::for_each(threads, rest, |(group, packs)| {
            let mut blobs = Vec::new();
            let made = self.pack_group(packer, group, |file, content, stat| {
                self.record(file, content, stat, mentions);
                blobs.push(content.blob);
            })?;
            self.index.record_packs(blobs.into_iter(), packs.insert(made));
            Ok(())
        })?;
        Ok(packs.into_iter().flatten().flatten().collect())
    }

    fn record(
        &self,
        member: Member<'_>,
        content: Content,
        stat: Option<Stat>,
        mentions: &AtomicU8,
    ) {
        member.unread().inspect(|file| file.record(content.blob, &stat.unwrap_or(file.stat), true));
        mentions.fetch_or(content.mentions, Ordering::Relaxed);
        self.progress.advance();
    }

    /// The packs that a group has already, if none of its files has changed since they were made or unpacked.
    fn known(&self, group: Group<'_>) -> Option<(Vec<Content>, Vec<Pack>)> {
        let content = |&(_, member): &(u64, Member<'_>)| match member {
            Member::Unread(file) => self.index.known(&file.stat),
            Member::Stored(&blob, _) => Some(Content { blob, mentions: 0 }),
        };
        let contents: Vec<Content> = group.iter().map(content).collect::<Option<_>>()?;
        self.index.packs(contents.iter().map(|it| it.blob)).map(|packs| (contents, packs))
    }

    /// Tells `found` of each file that has not vanished.
    fn pack_group(
        &self,
        packer: &Packer<'_>,
        group: Group<'_>,
        mut found: impl FnMut(Member<'_>, Content, Option<Stat>),
    ) -> Result<Vec<Pack>> {
        // Whole files that are in no pack yet.
        let (mut bytes, mut packs) = (Vec::new(), Vec::new());
        let flush = |bytes: &mut Vec<u8>| {
            let pack = (!bytes.is_empty()).then(|| packer.pack(bytes)).transpose();
            bytes.clear();
            pack
        };
        for &(_, member) in group {
            if bytes.len() + ALONE as usize > MAX_UNPACKED {
                packs.extend(flush(&mut bytes)?);
            }
            let (start, mut own_packs) = (bytes.len(), Vec::new());
            let mut take = |file: &File, size| {
                bytes.truncate(start);
                own_packs.clear();
                if size >= ALONE {
                    return self.pack_alone(packer, file.take(size), &mut own_packs);
                }
                bytes.reserve(size as usize);
                file.take(size).read_to_end(&mut bytes).cannot(|| "read it")?;
                Ok(Content {
                    blob: Blob::of(&bytes[start..]),
                    mentions: self.index.mentions(&bytes[start..]),
                })
            };
            let read = match member {
                Member::Unread(unread) => self
                    .index
                    .read(&unread.path, |file, size| {
                        unread
                            .is_upper
                            .then(|| upper::check_has_bytes(file))
                            .transpose()
                            .and_then(|_| take(file, size))
                    })?
                    .map(|(content, stat)| (content, Some(stat))),
                Member::Stored(&blob, _) => {
                    let object = self.source.open(blob.digest)?;
                    let content = object
                        .file()
                        .map_or(Ok(Content { blob, mentions: 0 }), |file| take(file, blob.size))?;
                    if content.blob != blob {
                        return Err(err!(
                            Io,
                            "{} has changed in the store; run `digestfs verify --repair`",
                            blob.digest
                        ));
                    }
                    Some((content, None))
                }
            };
            let Some((content, stat)) = read else {
                bytes.truncate(start);
                continue;
            };
            if !own_packs.is_empty() {
                packs.extend(flush(&mut bytes)?.into_iter().chain(own_packs));
            }
            found(member, content, stat);
        }
        packs.extend(flush(&mut bytes)?);
        Ok(packs)
    }

    /// Cuts a large file where its content says, so that an insertion changes only the pack that it falls in.
    fn pack_alone(
        &self,
        packer: &Packer<'_>,
        mut rest: std::io::Take<&File>,
        packs: &mut Vec<Pack>,
    ) -> Result<Content> {
        let mut examiner = self.index.examiner();
        let mut buffer = Vec::with_capacity(rest.limit().min(MAX_UNPACKED as u64) as usize);
        loop {
            let room = MAX_UNPACKED - buffer.len();
            rest.by_ref().take(room as u64).read_to_end(&mut buffer).cannot(|| "read it")?;
            let Some(chunk) = FastCDC::new(&buffer, 1 << 20, ALONE as usize, MAX_UNPACKED).next()
            else {
                return Ok(examiner.finish());
            };
            examiner.update(&buffer[..chunk.length]);
            packs.push(packer.pack(&buffer[..chunk.length])?);
            buffer.drain(..chunk.length);
        }
    }
}

/// `taken` counts the names that were tried for each stem.
fn free_name(root: &TreeBuilder, name: &str, taken: &mut HashMap<String, usize>) -> String {
    let stem = if name == "." { "_" } else { &name[..name.floor_char_boundary(240)] };
    let count = taken.entry(stem.into()).or_default();
    loop {
        *count += 1;
        let name = if *count == 1 { stem.into() } else { format!("{stem}.{count}") };
        if !root.entries.contains_key(&*name) {
            return name;
        }
    }
}

/// The number of each saved file that is a further name of an earlier one, with that one's number.
fn hard_links(files: Group<'_>) -> Vec<(usize, usize)> {
    let saved = files
        .iter()
        .map(|(_, it)| it.unread())
        .filter(|it| it.is_none_or(|file| file.found.get().is_some()));
    let mut firsts = HashMap::new();
    let linked = saved
        .enumerate()
        .filter_map(|(number, file)| Some((number, file.filter(|it| it.stat.links > 1)?)));
    let pairs = linked.map(|(number, file)| {
        (number, *firsts.entry((file.stat.inode(), file.found.get())).or_insert(number))
    });
    pairs.filter(|(number, first)| number != first).collect()
}
