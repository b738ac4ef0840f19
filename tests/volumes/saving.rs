//! What the save of a volume reads, and what it gives.

use super::{mount, save};
use crate::host::shared::{ALICE, Host};
use crate::saves::checkout::Checkout;
use crate::saves::{lay_out, objects};
use crate::support::{Blob, Sandbox};

/// The objects that `digestfs` opens when it is run with `arguments`.
fn opened_by(host: &Sandbox, arguments: &str) -> Vec<String> {
    let (steered, failpoints) = host.steered();
    failpoints.watch_disk();
    steered.shell(&format!("digestfs {arguments}")).ok();
    let opens = failpoints
        .disk_log()
        .into_iter()
        .filter(|line| line.starts_with("open ") && line.contains("/cas/"));
    opens.map(|line| line.trim_end_matches('"').rsplit('/').next().unwrap().to_owned()).collect()
}

#[test]
#[ignore = "needs root"]
fn a_save_and_the_next_mount_leave_all_that_is_unchanged_unread() {
    let test = Sandbox::begin();
    lay_out(&test);
    save(&test, "0", "work");
    let packs = objects(&test);
    mount(&test, "0", "out");
    save(&test, "1", "out");
    test.shell("echo changed > out/shut/in/file; chmod 700 out/large; mv out/large out/last").ok();
    let (large, changed) = (Blob::seeded(99, (8 << 20) + 1).hex, Blob::of("changed\n"));
    let opened = opened_by(&test, "save 2 out");
    assert!(
        !opened.contains(&large) && packs.iter().filter(|it| opened.contains(it)).count() <= 2,
        "{opened:?}"
    );
    assert!(test.stores(&changed));
    let opened = opened_by(&test, "restore 2 next --mount");
    assert!(
        opened.iter().filter(|it| it.len() == 64).count() < 8 && !opened.contains(&changed.hex),
        "{opened:?}"
    );
    assert_eq!(test.describe("next"), test.describe("out"));
}

#[test]
#[ignore = "needs root"]
fn exclusions_hard_links_and_other_paths_are_saved_as_from_a_copy() {
    let test = Sandbox::begin();
    let job = Checkout::new(
        &test,
        "out stamp plain",
        "mkdir -p out/logs; echo old | tee out/a.log out/logs/b > out/kept",
    );
    let script = "digestfs save 0 out; digestfs restore 0 out --mount
        echo new | tee stamp out/c.log > out/first; ln out/first out/second; ln out/kept out/link; mkfifo out/pipe; mkdir plain; touch plain/file
        digestfs save 1 out stamp plain --exclude '*.log' --exclude logs
        digestfs unmount out; rm -r stamp plain; digestfs restore 1 out stamp plain; test out/first -ef out/second; test out/kept -ef out/link";
    job.shell(script).ok().says("FIFO");
    assert_eq!(
        job.files("out stamp plain"),
        "out/first out/kept out/link out/second plain/file stamp"
    );
    job.shell("rm stamp; digestfs restore 1 out stamp plain --mount; mountpoint out; mountpoint plain; grep new stamp").ok();
}

#[test]
#[ignore = "needs root"]
fn a_save_stays_bound_to_its_path_though_the_file_that_binds_it_is_unread() {
    let test = Sandbox::begin();
    let job = Checkout::new(&test, "out", "mkdir out; pwd > out/path");
    job.shell(
        "digestfs save 0 out; digestfs restore 0 out --mount; touch out/new; digestfs save 1 out",
    )
    .ok();
    job.clone_at("one").shell("digestfs restore 1 out").exits(1).says("works only there");
}

#[test]
#[ignore = "needs root"]
fn roots_save_reads_nothing_outside_the_volume() {
    let (host, out) = (Host::begin(), format!("home/{ALICE}/out"));
    host.shell("mkdir -p out/sub secrets; touch out/sub/file; echo secret > secrets/file; chmod 700 secrets").ok();
    save(&host, "0", "out");
    mount(&host, "0", &out);
    host.shell_as(ALICE, "mkdir out/bound; rm -r out/sub; ln -s ../../../secrets out/sub; ! setfattr -n trusted.overlay.redirect -v /.. out/bound").ok();
    host.shell(&format!("mount --bind secrets {out}/bound")).ok();
    save(&host, "1", &out);
    assert_eq!(
        host.shell("digestfs restore 1 copy >&2; find copy -mindepth 1 -printf '%P %y\\n' | sort")
            .ok()
            .stdout,
        "bound d\nsub l\n"
    );
}

#[test]
#[ignore = "needs root"]
fn two_volumes_whose_files_differ_only_in_their_bytes_are_told_apart_by_a_plain_scan() {
    let test = Sandbox::begin();
    // Another store does not know the volume, so it goes through the mount, with its index.
    let other = test.with_store("other");
    for text in ["one", "two"] {
        test.shell(&format!(
            "mkdir -p work; echo {text} > work/file; touch -d @1000.5 work/file work"
        ))
        .ok();
        save(&test, text, "work");
        mount(&test, text, "out");
        save(&other, "key", "out");
        other.shell(&format!("digestfs restore key {text}; grep {text} {text}/file")).ok();
    }
}

#[test]
#[ignore = "needs root"]
fn a_volume_stays_while_it_is_saved_and_a_file_that_is_replaced_is_never_saved_as_zeros() {
    let test = Sandbox::begin();
    test.write("work/lower", "bytes");
    save(&test, "0", "work");
    mount(&test, "0", "out");
    test.write("out/upper", "other");
    let (steered, failpoints) = test.steered();
    let (pause, mut saving) =
        (failpoints.pause("paths-scanned"), steered.start(&["save", "1", "out"]));
    pause.wait_until_reached();
    test.run(&["unmount", "out"]).exits(1);
    test.shell("mv out/lower out/upper").ok();
    pause.resume();
    saving.wait().exits(2).says("try again");
}
