//! Man pages, completions and scripts.

use std::fs;

use crate::project_file;
use crate::support::Sandbox;

#[test]
fn every_command_has_a_man_page_and_completions() {
    let test = Sandbox::begin();
    test.run(&["generate", "out"]).ok();
    let read = |name: &str| fs::read_to_string(test.path("out").join(name)).unwrap();
    let help = test.run(&["--help"]).ok().stdout;
    let table = help.split_once("Commands:\n").unwrap().1.split_once("\n\n").unwrap().0;
    let commands = table.lines().filter_map(|line| line[2..].split(' ').next());
    let commands = Vec::from_iter(commands.filter(|name| !["", "help"].contains(name)));
    assert!(commands.contains(&"push"), "{commands:?}");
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
