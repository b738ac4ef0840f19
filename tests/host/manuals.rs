//! Man pages, completions and scripts.

use std::collections::BTreeSet;
use std::fs;

use super::project_file;
use crate::support::Sandbox;

#[test]
fn every_command_has_a_group_in_the_help_a_man_page_and_completions() {
    let test = Sandbox::begin();
    test.run(&["generate", "out"]).ok();
    let read = |name: &str| fs::read_to_string(test.path("out").join(name)).unwrap();
    let help = test.run(&["--help"]).ok().stdout;
    let tables =
        help.split_once("Objects by digest:\n").unwrap().1.split_once("Options:").unwrap().0;
    let commands = tables.lines().filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let commands = BTreeSet::from_iter(commands.filter(|name| !name.is_empty()));
    let pages = fs::read_dir(test.path("out/man")).unwrap().map(|page| page.unwrap().file_name());
    for page in
        pages.filter_map(|page| Some(page.to_str()?.strip_prefix("digestfs-")?.replace(".1", "")))
    {
        let group = page.split('-').next().unwrap();
        assert!(commands.contains(&*page) || commands.contains(group), "--help lacks {page}");
    }
    for command in commands {
        assert!(read(&format!("man/digestfs-{command}.1")).contains(".SH SYNOPSIS"));
        for shell in ["digestfs.bash", "_digestfs", "digestfs.fish"] {
            assert!(read(&format!("completions/{shell}")).contains(command));
        }
    }
    assert!(read("man/digestfs-mount.1").contains("allow\\-other"));
    // What the manual must warn of.
    assert!(read("man/digestfs-mount.1").contains("staging/"));
}

#[test]
#[ignore = "needs bash"]
fn bash_completes_a_flag() {
    let test = Sandbox::begin();
    let script = "digestfs generate .; . completions/digestfs.bash
        COMP_WORDS=(digestfs mount --allow); COMP_CWORD=2
        _digestfs digestfs --allow mount; echo \"${COMPREPLY[@]}\"";
    let outcome = test.spawn(test.program("bash").args(["-c", script])).wait();
    assert_eq!(outcome.ok().stdout, "--allow-other\n");
}

#[test]
#[ignore = "needs shellcheck"]
fn the_shipped_scripts_pass_shellcheck() {
    let test = Sandbox::begin();
    let scripts = "examples/*.sh packaging/build-deb packaging/debian/*";
    test.shell(&format!("cd {:?}; shellcheck {scripts}", project_file("."))).ok();
}
