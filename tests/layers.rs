//! The source keeps to its layers: who may import whom, and who may decide how long a call waits.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// Top first. A module imports only from the rows below its own, and from [`VALUES`].
const ROWS: [&[&str]; 9] = [
    &["cli"],
    &["daemon"],
    &["fuse"],
    &["fs", "http", "go", "overlay"],
    &["cache"],
    &["verify"],
    &["gc", "transfer", "remote"],
    &["tree"],
    &["store"],
];

/// The bottom row. These may import each other, but not in a cycle.
const VALUES: [&str; 18] = [
    "config",
    "address",
    "namespace",
    "wait",
    "digest",
    "id",
    "error",
    "handover",
    "clock",
    "os",
    "backoff",
    "parallel",
    "progress",
    "route",
    "seam",
    "turnstile",
    "units",
    "wire",
];

/// Each part of a door, and the one module beside the values that it may import.
const DOORS: [(&str, &str); 5] =
    [("fuse", "fs"), ("fs", "cache"), ("http", "cache"), ("go", "cache"), ("overlay", "cache")];

/// Where a budget for waiting may be made, unit tests aside. All other code is handed one.
const MAKE_BUDGETS: [&str; 4] = ["cli", "daemon", "cache/api.rs", "wait.rs"];
/// Where a budget may be widened.
const WIDEN_BUDGETS: [&str; 3] = ["fuse", "http", "wait.rs"];

/// What one file does that the rules are about.
#[derive(Default)]
struct Facts {
    /// The names that it takes from the crate's root.
    imports: BTreeSet<String>,
    makes_budget: bool,
    widens_budget: bool,
}

/// Where in the crate some tokens are.
#[derive(Clone, Copy)]
struct Scope {
    /// How many `super`s lead to the root.
    depth: usize,
    is_test: bool,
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
    fn scan(&mut self, stream: TokenStream, scope: Scope) {
        let tokens = Vec::from_iter(stream);
        let mut in_test_item = false;
        for (index, token) in tokens.iter().enumerate() {
            let (before, rest) = tokens.split_at(index);
            let is_test = scope.is_test || in_test_item;
            if let Some(path) = after(rest, &["crate", ":", ":"]) {
                self.follow(path, 0);
            } else if after(rest, &["crate", "as"]).is_some() {
                self.imports.insert("self".into());
            } else if is(Some(token), "super") {
                self.follow(rest, scope.depth);
            }
            if let Some(path) = after(rest, &["Wait", ":", ":"]) {
                let is_budget = is(path.first(), "COMMAND") || is(path.first(), "BACKGROUND");
                self.makes_budget |= is_budget && !is_test;
                self.widens_budget |= is(path.first(), "allowing");
            }
            if let Some([TokenTree::Group(_), ..]) = after(rest, &[".", "allowing"]) {
                self.widens_budget = true;
            }

            if let TokenTree::Group(group) = token {
                let is_block = group.delimiter() == Delimiter::Brace;
                let is_module = is_block && is(before.iter().nth_back(1), "mod");
                let depth = scope.depth + usize::from(is_module);
                self.scan(group.stream(), Scope { depth, is_test });
                let text = || group.stream().to_string().replace(' ', "");
                in_test_item |= is(before.last(), "#") && text() == "cfg(test)";
                in_test_item &= !is_block;
            }
            in_test_item &= !is(Some(token), ";") && !is(Some(token), ",");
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
    let door = DOORS.iter().find(|(door, _)| *door == module);
    match (row_of(other), door) {
        _ if other == module || VALUES.contains(&other) => None,
        (None, _) => Some("which is in no row; name the module that it comes from".into()),
        (Some(other_row), _) if other_row <= row => Some("which is not in a lower row".into()),
        (_, Some((_, only))) if other != *only => {
            Some(format!("but may import only {only} and the values"))
        }
        _ => None,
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
        facts.scan(
            tokens.clone(),
            Scope { depth: modules.len(), is_test: modules.contains(&"tests") },
        );

        let is_in = |places: &[&str]| places.iter().any(|place| Path::new(path).starts_with(place));
        if facts.makes_budget && !is_in(&MAKE_BUDGETS) {
            found.push(format!("{path} makes a budget for waiting; take the caller's"));
        }
        if facts.widens_budget && !is_in(&WIDEN_BUDGETS) {
            found.push(format!("{path} widens a budget for waiting, which only fuse may do"));
        }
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
fn a_door_reaches_no_further_than_the_cache() {
    assert_allowed("fs/mod.rs", "use crate::{cache, digest};");
    assert_allowed("fuse/mod.rs", "use crate::{fs, wait};");
    assert_breach("fs/mod.rs", "use crate::store;", "only cache and the values");
    assert_breach("fuse/mod.rs", "use crate::cache;", "only fs and the values");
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

#[test]
fn budgets_are_made_only_at_the_top() {
    for budget in ["Wait::COMMAND", "crate::wait::Wait::BACKGROUND"] {
        let code = format!("fn f() {{ g({budget}) }}");
        for path in ["cli/put.rs", "daemon/mod.rs", "cache/api.rs", "wait.rs", "remote/tests/s3.rs"]
        {
            assert_allowed(path, &code);
        }
        assert_allowed("gc/run.rs", &format!("#[cfg(test)] mod tests {{ {code} }}"));
        for before in ["", "#[cfg(test)] mod tests;", "#[cfg(test)] fn t() {}", "#[cfg(not(test))]"]
        {
            assert_breach("cache/fetch.rs", &format!("{before} {code}"), "makes a budget");
        }
    }
}

#[test]
fn budgets_are_widened_only_in_fuse() {
    for code in ["fn f() { wait.allowing(disk) }", "fn f() { Wait::allowing(wait, disk) }"] {
        assert_allowed("fuse/dispatch.rs", code);
        assert_allowed("wait.rs", code);
        assert_breach("fs/mod.rs", code, "widens a budget");
        assert_breach("cli/mod.rs", code, "widens a budget");
    }
}
