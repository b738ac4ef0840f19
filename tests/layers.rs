//! The source keeps to its layers: who may import whom.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// Top first. A module imports only from the rows below its own, and from [`VALUES`].
const ROWS: [&[&str]; 10] = [
    &["cli"],
    &["daemon"],
    &["fuse"],
    &["mount", "server", "go", "erofs"],
    &["cache"],
    &["verify"],
    &["gc", "files", "remote"],
    &["pack"],
    &["tree"],
    &["store"],
];

/// The bottom row. These may import each other, but not in a cycle.
const VALUES: [&str; 20] = [
    "address",
    "backoff",
    "clock",
    "config",
    "digest",
    "error",
    "failpoint",
    "handover",
    "id",
    "names",
    "os",
    "parallel",
    "policy",
    "progress",
    "recent",
    "route",
    "semaphore",
    "single_flight",
    "units",
    "wait",
];

/// The names that one file takes from the crate's root.
#[derive(Default)]
struct Facts {
    imports: BTreeSet<String>,
}

fn is(token: Option<&TokenTree>, text: &str) -> bool {
    match token {
        Some(TokenTree::Ident(word)) => word == text,
        Some(TokenTree::Punct(mark)) => text.chars().eq([mark.as_char()]),
        _ => false,
    }
}

/// What follows `texts`, if `tokens` start with them.
fn after<'a>(tokens: &'a [TokenTree], texts: &[&str]) -> Option<&'a [TokenTree]> {
    let matches = texts.iter().enumerate().all(|(index, text)| is(tokens.get(index), text));
    matches.then(|| &tokens[texts.len()..])
}

impl Facts {
    /// Reads tokens and not a syntax tree, so that it also sees into macros.
    /// `depth` is how many `super`s lead to the root.
    fn scan(&mut self, stream: TokenStream, depth: usize) {
        let tokens = Vec::from_iter(stream);
        for (index, token) in tokens.iter().enumerate() {
            let (before, rest) = tokens.split_at(index);
            if let Some(path) = after(rest, &["crate", ":", ":"]) {
                self.follow(path, 0);
            } else if after(rest, &["crate", "as"]).is_some() {
                self.imports.insert("self".into());
            } else if is(Some(token), "super") {
                self.follow(rest, depth);
            }
            if let TokenTree::Group(group) = token {
                let is_module =
                    group.delimiter() == Delimiter::Brace && is(before.iter().nth_back(1), "mod");
                self.scan(group.stream(), depth + usize::from(is_module));
            }
        }
    }

    /// Follows a path from a module that is `depth` below the root.
    fn follow(&mut self, path: &[TokenTree], depth: usize) {
        match path {
            [TokenTree::Group(list), ..] if list.delimiter() == Delimiter::Brace => {
                let list = Vec::from_iter(list.stream());
                list.split(|token| is(Some(token), ",")).for_each(|path| self.follow(path, depth));
            }
            _ if let Some(rest) = after(path, &["super", ":", ":"]) => {
                self.follow(rest, depth.saturating_sub(1));
            }
            _ if depth == 1 && after(path, &["super", "as"]).is_some() => {
                self.imports.insert("self".into());
            }
            [name, ..] if depth == 0 => drop(self.imports.insert(name.to_string())),
            _ => {}
        }
    }
}

fn row_of(module: &str) -> Option<usize> {
    let row = ROWS.iter().position(|row| row.contains(&module));
    row.or(VALUES.contains(&module).then_some(ROWS.len()))
}

/// Why `module`, which is in `row`, may not import `other`.
fn objection(module: &str, row: usize, other: &str) -> Option<String> {
    match row_of(other) {
        _ if other == module || VALUES.contains(&other) => None,
        None => Some("which is in no row; name the module that it comes from".into()),
        Some(other_row) => (other_row <= row).then(|| "which is not in a lower row".into()),
    }
}

/// Whether a chain of `imports` leads from `module` back to it.
fn is_in_cycle(module: &str, imports: &BTreeMap<&str, BTreeSet<String>>) -> bool {
    let (mut seen, mut ahead) = (BTreeSet::new(), vec![module]);
    while let Some(next) = ahead.pop() {
        let others = imports.get(next).into_iter().flatten().map(String::as_str);
        ahead.extend(others.filter(|&other| other != next && seen.insert(other)));
    }
    seen.contains(module)
}

/// The module behind each name that the crate's root passes on with `use`.
fn reexports(root: &str) -> BTreeMap<String, String> {
    let tokens = Vec::from_iter(root.parse::<TokenStream>().unwrap());
    let mut origins = BTreeMap::new();
    for item in tokens.split(|token| is(Some(token), ";")) {
        let Some(path) = item.split(|token| is(Some(token), "use")).nth(1) else { continue };
        let path = after(path, &["crate", ":", ":"]).unwrap_or(path);
        let [module, .., last] = path else { continue };
        let names = last.to_string();
        let names = names.split([',', '{', '}']).filter_map(|name| name.split_whitespace().last());
        origins.extend(names.map(|name| (name.to_owned(), module.to_string())));
    }
    origins
}

/// A sentence for each breach in these files, which are given by their paths below `src`.
fn breaches(files: &[(impl AsRef<str>, impl AsRef<str>)]) -> Vec<String> {
    let (mut found, mut among_values) = (Vec::new(), BTreeMap::<_, BTreeSet<_>>::new());
    let root = files.iter().find(|(path, _)| path.as_ref() == "lib.rs");
    let origins = reexports(root.map_or("", |(_, source)| source.as_ref()));
    for (path, source) in files {
        let path = path.as_ref();
        let tokens: TokenStream = source.as_ref().parse().expect(path);
        let modules = path.trim_end_matches(".rs").trim_end_matches("/mod").split('/');
        let modules = Vec::from_iter(modules);
        let (module, mut facts) = (modules[0], Facts::default());
        facts.scan(tokens.clone(), modules.len());
        if ["lib.rs", "main.rs"].contains(&path) {
            let declared = Vec::from_iter(tokens);
            let declared = declared.windows(2).filter(|pair| is(pair.first(), "mod"));
            let unplaced =
                declared.map(|pair| pair[1].to_string()).filter(|it| row_of(it).is_none());
            found.extend(
                unplaced.map(|module| format!("{path} declares {module}, which is in no row")),
            );
            continue;
        }
        let Some(row) = row_of(module) else {
            found.push(format!("{path} is in no row"));
            continue;
        };
        let origin = |name: String| {
            origins.get(&name).cloned().filter(|_| row_of(&name).is_none()).unwrap_or(name)
        };
        let imports = BTreeSet::from_iter(facts.imports.into_iter().map(origin));
        for other in &imports {
            found.extend(
                objection(module, row, other).map(|why| format!("{path} imports {other}, {why}")),
            );
        }
        if VALUES.contains(&module) {
            among_values.entry(module).or_default().extend(imports);
        }
    }
    let cyclic = among_values.keys().filter(|module| is_in_cycle(module, &among_values));
    found.extend(cyclic.map(|module| format!("{module} is in a cycle of imports")));
    found
}

fn read_sources(root: &Path, directory: &Path, files: &mut Vec<(String, String)>) {
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            read_sources(root, &path, files);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let name = path.strip_prefix(root).unwrap().to_str().unwrap();
            files.push((name.to_owned(), fs::read_to_string(&path).unwrap()));
        }
    }
}

#[test]
fn the_source_keeps_to_its_layers() {
    let (root, mut files) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), Vec::new());
    read_sources(&root, &root, &mut files);
    assert!(files.iter().any(|(path, _)| path == "cache/api.rs"));
    files.sort();
    let found = breaches(&files);
    assert!(found.is_empty(), "in src/:\n{}", found.join("\n"));
}

#[track_caller]
fn assert_breach(path: &str, source: &str, words: &str) {
    let found = breaches(&[(path, source)]);
    assert!(matches!(&found[..], [one] if one.contains(words)), "{path}: {source}: {found:?}");
}

#[track_caller]
fn assert_allowed(path: &str, source: &str) {
    assert_eq!(breaches(&[(path, source)]), [""; 0], "{source}");
}

#[test]
fn an_import_is_found_however_it_is_written() {
    for source in [
        "use crate::cache::Cache;",
        "use crate::{error::Error, cache::{self, Cache}};",
        "pub use crate::{{id, cache as other}};",
        "use super::super::cache;",
        "use self::super::{super::{cache::Cache}, dir};",
        "fn f() -> Vec<crate::cache::Cache> {}",
        "fn f() { println!(\"{}\", crate::cache::name()) }",
        "macro_rules! m { () => { $crate::cache::name() } }",
        "mod inner { use super::super::super::cache; }",
    ] {
        assert_breach("store/names.rs", source, "imports cache");
    }
    assert_breach("store/mod.rs", "use super::cache;", "imports cache");
    for source in ["use crate::Cache;", "use crate::*;", "use crate as root;", "use super as root;"]
    {
        assert_breach("store/mod.rs", source, "name the module");
    }
}

#[test]
fn a_name_from_the_root_counts_as_its_module() {
    let root = ("lib.rs", "pub use cache::{Cache, Hold}; pub use crate::error::Error;");
    let found = breaches(&[root, ("store/mod.rs", "use crate::{Error, Hold};")]);
    assert_eq!(found, ["store/mod.rs imports cache, which is not in a lower row"]);
}

#[test]
fn what_only_looks_like_an_import_is_none() {
    for source in [
        "// crate::cache\n/// [crate::cache]\nconst TEXT: &str = \"crate::cache\";",
        "pub(crate) use super::cache; pub(super) fn cache() {}",
        "mod inner { use super::super::cache; }",
        "use crate::{store::cache, error::{cli, Error}};",
    ] {
        assert_allowed("store/names.rs", source);
    }
}

#[test]
fn a_module_imports_only_from_lower_rows() {
    assert_allowed("verify/mod.rs", "use crate::{gc, remote, tree, store, config};");
    assert_breach("gc/mod.rs", "use crate::verify;", "not in a lower row");
    assert_breach("gc/mod.rs", "use crate::remote;", "not in a lower row");
    assert_breach("config.rs", "use crate::store;", "not in a lower row");
}

#[test]
fn values_form_no_cycle() {
    let chain = [("id.rs", "use crate::{id, digest};"), ("digest.rs", "use crate::error;")];
    assert_eq!(breaches(&chain), [""; 0]);
    let found = breaches(&[chain[0], chain[1], ("error.rs", "use super::id;")]);
    assert_eq!(found, ["digest", "error", "id"].map(|it| format!("{it} is in a cycle of imports")));
}

#[test]
fn every_module_is_in_a_row() {
    assert_breach("extra/mod.rs", "", "in no row");
    assert_breach("lib.rs", "mod store; pub mod extra {}", "declares extra");
}
