//! What a restore deletes, and what it must never delete.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::checkout::Checkout;
use crate::support::Sandbox;

/// Saves `key`, with the files `a` and `sub/b`.
fn save_two(test: &Sandbox) {
    test.shell("mkdir -p two/sub; echo a > two/a; echo b > two/sub/b; digestfs save key two").ok();
}

#[test]
fn an_output_directory_becomes_exactly_the_save() {
    let test = Sandbox::begin();
    let job = Checkout::new(&test, "out", "");
    job.shell(
        "mkdir -p out/{dir,kept,shut}; cd out; for name in file dir/x kept/x shut/x mode edited; do echo 1 > $name; done
        ln -s file link; chmod 555 shut; cd ..; digestfs save key out",
    )
    .ok();
    let saved = job.describe("out");
    let inode = || fs::metadata(job.root.join("out/kept/x")).unwrap().ino();
    let before = inode();
    job.shell(
        "cd out; rm -r file dir; mkdir -p file/deep stale/deep; touch dir file/deep/x stale/deep/x kept/stale
        chmod 700 mode shut; touch shut/stale; chmod 500 shut stale/deep; ln -sfn kept link; echo 2 > edited; mkfifo pipe
        cd ..; digestfs restore key out",
    )
    .ok();
    assert_eq!(job.describe("out"), saved);
    assert_eq!(inode(), before, "a file that was right was written again");
    assert_eq!(job.words("ls -A"), ".git .gitignore out");
}

#[test]
fn what_the_save_excluded_stays() {
    let test = Sandbox::begin();
    let job = Checkout::new(&test, "out", "");
    let script = "mkdir -p out/debug; touch out/debug/app; digestfs save key out --exclude '*/incremental' --exclude out/log
        mkdir -p out/{debug,release}/incremental; touch out/{debug,release}/{incremental/x,stale} out/log
        cd out/debug; digestfs restore key ..";
    job.shell(script).ok();
    let due = "out/debug/app out/debug/incremental/x out/log out/release/incremental/x";
    assert_eq!(job.files("out"), due);
}

#[test]
fn an_edit_that_keeps_size_and_time_is_seen() {
    let test = Sandbox::begin();
    let job = Checkout::new(&test, "out", "");
    let edit = "touch -r out/a ../then; echo 2 1<> out/a; touch -r ../then out/a";
    let script = format!(
        "mkdir out; echo 1 > out/a; digestfs save one out; {edit}; digestfs restore one out; cat out/a
        {edit}; digestfs save two out; digestfs restore two ../copy; cat ../copy/a"
    );
    assert_eq!(job.words(&script), "1 2");
}

#[test]
#[ignore = "needs strace"]
fn files_that_have_not_changed_are_not_opened() {
    let test = Sandbox::begin();
    super::lay_out(&test);
    let opened = |command: &str| {
        let trace = format!("strace -fo trace -e trace=openat,openat2 digestfs {command} >&2");
        test.shell(&format!("{trace}; grep -c 'file[0-9]*\"\\|large\"' trace || true")).ok().stdout
    };
    assert_eq!(opened("save key work"), "42\n");
    assert_eq!(opened("save key work"), "0\n");
    assert_eq!(opened("restore key copy"), "42\n");
    assert_eq!(opened("restore key copy"), "0\n");
    assert_eq!(opened("save again copy"), "0\n");
}

#[test]
fn a_home_directory_is_merged_into_also_under_git() {
    let test = Sandbox::begin();
    save_two(&test);
    let home = test.with_variable("HOME", test.path("home").display());
    for prepare in [
        "mkdir -p home/.cache/tool; chmod 700 home",
        "git init -q home; echo '*' > home/.gitignore",
    ] {
        let script = format!(
            "{prepare}; cd home; touch precious .cache/tool/precious
            digestfs restore key ~; digestfs restore key .cache/tool; cd .cache; digestfs restore key tool
            test -e ~/precious -a -e tool/precious -a -e ~/a -a -e tool/sub/b; test $(stat -c %a ~) = 700"
        );
        home.shell(&script).ok().says("differs from the save");
    }
    home.shell("digestfs restore key ~ --exact").exits(2).says("home directory");
    home.shell("digestfs restore key . --exact").exits(2).says("home directory");
}

#[test]
fn a_directory_with_tracked_or_new_files_is_merged_into() {
    let test = Sandbox::begin();
    save_two(&test);
    let job = Checkout::new(
        &test,
        "*.o",
        "mkdir -p tracked/sub; echo mine > tracked/a; echo mine > tracked/sub/b",
    );
    job.shell(
        "mkdir new; touch new/{draft,x.o} tracked/x.o; echo edited > tracked/a; rm tracked/sub/b",
    )
    .ok();
    job.shell("digestfs restore key tracked; digestfs restore key new")
        .ok()
        .says("differs from the save");
    assert_eq!(job.files("new tracked"), "new/a new/draft new/sub/b new/x.o tracked/a tracked/x.o");
    assert_eq!(job.words("cat tracked/a"), "edited");

    job.shell("digestfs restore key tracked --exact").ok();
    assert_eq!(job.words("grep -r . tracked | sort"), "tracked/a:a tracked/sub/b:b");
    job.shell("digestfs restore key . --exact").exits(2).says("the checkout");
}

#[test]
fn merge_deletes_nothing_in_an_output_directory() {
    let test = Sandbox::begin();
    save_two(&test);
    let job = Checkout::new(&test, "out", "");
    job.shell("mkdir -p out/a; touch out/{stale,a/x}; digestfs restore key out --merge").ok();
    assert_eq!(job.files("out"), "out/a/x out/stale out/sub/b");
}

#[test]
fn nested_clones_submodules_and_the_repository_lose_nothing() {
    let test = Sandbox::begin();
    save_two(&test);
    let library = Checkout::new(&test, "out", "mkdir src; touch src/lib.c");
    let add =
        format!("git -c protocol.file.allow=always submodule -q add {:?} module", library.root);
    let job = Checkout::new(&test, "vendor", &add);
    let script = format!(
        "git clone -q {:?} vendor/deep/clone; mkdir module/out; touch module/out/stale module/src/draft",
        library.root
    );
    job.shell(&script).ok();
    for path in [
        "vendor",
        "vendor/deep/clone",
        "vendor/deep/clone/src",
        "module",
        "module/src",
        ".git/refs",
    ] {
        let before = job.words(&format!("find {path}"));
        job.shell(&format!("digestfs restore key {path}; ls -d {before}")).ok();
    }
    // What the submodule itself ignores is an output.
    job.shell("digestfs restore key module/out").ok();
    assert_eq!(job.files("module/out"), "module/out/a module/out/sub/b");
}

#[test]
fn a_symlink_is_judged_by_where_it_leads() {
    let test = Sandbox::begin();
    save_two(&test);
    let job = Checkout::new(&test, "out to-*", "mkdir src; touch src/main.c");
    let script = "mkdir ../shared out; touch ../shared/precious out/stale
        ln -s ../shared to-shared; ln -s src to-src; ln -s out to-out; ln -s ../absent to-absent
        for link in to-*; do digestfs restore key $link; test -L $link; done
        test -e ../shared/precious -a -e src/main.c -a ! -e out/stale -a -e ../absent/a";
    job.shell(script).ok();
}

#[test]
#[ignore = "needs root"]
fn a_mount_point_is_restored_in_place_and_a_mount_below_loses_nothing() {
    let test = Sandbox::begin();
    save_two(&test);
    let job = Checkout::new(&test, "out", "");
    let script = "mkdir out ../volume; mount -t tmpfs none out; mkdir out/{data,sub} out/lost+found
        mount --bind ../volume out/data; mount -t tmpfs none out/sub; touch out/{stale,data/precious,sub/precious}
        digestfs restore key out; digestfs restore key out --exact; digestfs cached other out -- true";
    job.shell(script).ok().says("differs from the save");
    assert_eq!(job.files("out"), "out/data/precious out/sub/b out/sub/precious");
    assert_eq!(job.words("ls -A out out/sub"), "out: data lost+found sub out/sub: b precious");
}

#[test]
fn where_git_cannot_answer_it_merges_and_still_spares_tracked_files() {
    let test = Sandbox::begin();
    save_two(&test);
    for (version, is_missing) in [(2, true), (4, true), (2, false)] {
        let job = Checkout::new(&test, "out", "mkdir src; echo mine > src/a; touch src/also");
        job.shell(&format!(
            "git update-index --index-version {version}; mkdir out; touch out/stale"
        ))
        .ok();
        let blind = if is_missing { job.without_git() } else { job.clone() };
        job.shell(&format!("{is_missing} || echo '[broken' >> .git/config")).ok();
        blind
            .shell("digestfs restore key out; digestfs restore key src")
            .ok()
            .says("git cannot tell");
        assert_eq!(job.files("out"), "out/a out/stale out/sub/b");
        assert_eq!(job.words("cat src/a src/sub/b"), "mine b");
    }
}

#[test]
fn the_store_survives_inside_an_output_directory() {
    let test = Sandbox::begin();
    let job = Checkout::new(&test, "out", "");
    let job = job.on(&test.with_store(job.root.join("out/deep/store")));
    let script = "mkdir -p out; touch out/app; digestfs save key out; touch out/stale out/deep/stale
        digestfs restore key out; ls out out/deep; digestfs cached other out -- true; digestfs restore key out; ls out";
    assert_eq!(job.words(script), "out: app deep out/deep: store app deep");
}

#[test]
fn hard_links_within_the_save_come_back_and_no_others() {
    let test = Sandbox::begin();
    let job = Checkout::new(&test, "out more", "");
    let script = "mkdir out more; head -c 1M /dev/urandom > out/0; for n in {1..39}; do ln out/0 out/$n; done
        ln out/0 more/0; echo same | tee out/x > out/y; digestfs save key out more";
    job.shell(script).ok();
    let restore = "digestfs restore key out more; stat -c %h out/{0,39,x,y} more/0";
    let fresh = job.clone_at("one");
    assert_eq!(fresh.words(restore), "41 41 1 1 41");
    assert_eq!(
        fresh.words(&format!("cp out/0 copy; mv copy out/39; ln -f out/x out/y; {restore}")),
        "41 41 1 1 41"
    );

    // A file that is also another's must not get the save's mode.
    let script = format!(
        "ln out/x ../outside; chmod 600 ../outside; {restore}; stat -c %a ../outside out/x"
    );
    assert_eq!(fresh.words(&script), "41 41 1 1 41 600 644");
}

#[test]
fn a_directory_keeps_or_inherits_its_set_group_id_bit() {
    let test = Sandbox::begin();
    save_two(&test);
    let job = Checkout::new(&test, "out shared", "");
    let script = "mkdir out shared; touch out/stale; chmod g+s out shared
        digestfs restore key out; digestfs restore key shared/new; stat -c %a out out/sub shared/new shared/new/sub out/a";
    assert_eq!(job.words(script), "2755 2755 2755 2755 644");
}

#[test]
fn a_merge_spares_other_repositories_and_what_they_track() {
    let test = Sandbox::begin();
    let job = Checkout::new(&test, "deps", "");
    // A split index has entries of its own only for files that are no older than it.
    for (number, (clone, path, index, date)) in [
        ("deps/x", "deps", "no-split", "now"),
        ("../beside", "../beside/src", "no-split", "now"),
        ("deps/y", "deps/y/src", "split", "tomorrow"),
        ("deps/z", "deps/z/src", "split", "yesterday"),
    ]
    .into_iter()
    .enumerate()
    {
        let script = format!(
            "git init -q {clone}; (cd {clone}; mkdir src; echo 1 > src/file; commit one); digestfs save key{number} {path}
            (cd {clone}; echo 2 > src/file; touch -d {date} src/file; commit two
             echo edited > src/file; git update-index --{index}-index)
            digestfs restore key{number} {path} --merge; cd {clone}; cat src/file; git log --format=%s"
        );
        assert_eq!(job.words(&script), "edited two one", "{path}");
    }
}
