//! Telling from a command line which programs it runs. One too many only costs a miss when that program changes.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

const SHELLS: [&str; 5] = ["sh", "bash", "dash", "ash", "zsh"];
/// Each runs the first of its arguments that is a program.
const WRAPPERS: [&str; 6] = ["env", "nice", "nohup", "stdbuf", "time", "timeout"];
const KEYWORDS: [&str; 6] = ["exec", "if", "then", "else", "do", "!"];
/// Scripts may name each other as interpreters without end.
const MAX_LINES: usize = 256;

fn words(text: &str) -> Vec<OsString> {
    text.split_whitespace().map(|word| word.trim_matches(['"', '\'']).into()).collect()
}

/// Each program's name and file: the first word of `command`, what a wrapper or a shell is told to run, and the
/// interpreters of all those. None that `is_output` counts, since a fresh workspace lacks it.
pub(super) fn programs(
    command: &[OsString],
    is_output: &dyn Fn(&Path) -> bool,
) -> Vec<(String, PathBuf)> {
    let search = std::env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    let (mut found, mut pending) =
        (Vec::<(String, PathBuf)>::new(), vec![(command.to_vec(), search, false)]);
    for _ in 0..MAX_LINES {
        let Some((line, mut search, is_wrapped)) = pending.pop() else { break };
        let mut rest = line.iter();
        let first = rest.by_ref().find_map(|word| {
            if let Some(value) = word.as_bytes().strip_prefix(b"PATH=") {
                // A shell would put the old value in place of `$PATH`.
                search = [OsStr::from_bytes(value), &search].join(":".as_ref());
            }
            let program = find_program(word, &search, is_output);
            let is_prelude = is_wrapped
                || word.as_bytes().contains(&b'=')
                || KEYWORDS.iter().any(|it| word == it);
            (program.is_some() || !is_prelude).then_some((word, program))
        });
        let Some((word, Some(program))) = first else { continue };
        let name = Path::new(word).file_name().unwrap_or_default().to_string_lossy().into_owned();
        let mut files = vec![(name.clone(), program)];
        if WRAPPERS.contains(&&*name) {
            // `env -S` takes the whole line as one word.
            let split = |word: &OsString| match word.to_str() {
                Some(text) if rest.len() <= 2 && !Path::new(text).exists() => words(text),
                _ => vec![word.clone()],
            };
            pending.push((rest.clone().flat_map(split).collect(), search.clone(), true));
        } else if SHELLS.contains(&&*name) {
            let is_flag = |word: &&OsString| {
                word.as_bytes().starts_with(b"-") && word.as_bytes().ends_with(b"c")
            };
            if let Some(script) = rest.clone().skip_while(|word| !is_flag(word)).nth(1) {
                let script = script.to_string_lossy();
                let lines = script.split([';', '&', '|', '(', ')', '`', '\n']);
                pending.extend(lines.map(|line| (words(line), search.clone(), false)));
            } else if let Some(script) =
                rest.map(Path::new).find(|it| it.is_file() && !is_output(it))
            {
                files.push((
                    script.file_name().unwrap_or_default().to_string_lossy().into(),
                    script.into(),
                ));
            }
        }
        for (name, file) in files {
            if !found.iter().any(|(_, known)| *known == file) {
                pending
                    .extend(interpreter(&file).map(|line| (words(&line), search.clone(), false)));
                found.push((name, file));
            }
        }
    }
    found
}

/// As `execvp` would find it.
fn find_program(
    word: &OsStr,
    search: &OsStr,
    is_output: &dyn Fn(&Path) -> bool,
) -> Option<PathBuf> {
    let candidates = match word.as_bytes().contains(&b'/') {
        true => vec![word.into()],
        false => {
            Vec::from_iter(std::env::split_paths(search).map(|directory| directory.join(word)))
        }
    };
    let is_program = |path: &PathBuf| {
        path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    };
    candidates.into_iter().filter(is_program).find(|path| !is_output(path))
}

/// The rest of a script's `#!` line.
fn interpreter(program: &Path) -> Option<String> {
    let mut start = Vec::new();
    File::open(program).ok()?.take(256).read_to_end(&mut start).ok()?;
    Some(String::from_utf8_lossy(start.strip_prefix(b"#!")?).lines().next()?.to_owned())
}
