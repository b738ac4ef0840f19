//! A real compiler, running from a tree.

use std::time::Duration;

use super::evict_all;
use crate::support::{Sandbox, eventually};

#[test]
#[ignore = "needs gcc"]
fn a_build_has_the_same_output_through_ten_reloads() {
    let sandbox = Sandbox::begin_with_deadline(Duration::from_secs(400));
    let gather = r#"mkdir -p tools/bin tools/include
        cp -L "$(command -v gcc)" "$(command -v as)" "$(gcc -print-prog-name=cc1)" tools/bin
        cp -a "$(gcc -print-file-name=include)" tools/own
        cp -L /usr/include/*.h tools/include
        cp -aL /usr/include/linux /usr/include/asm-generic "/usr/include/$(gcc -print-multiarch)"/* tools/include"#;
    sandbox.shell(gather).ok();
    for unit in 0..24 {
        let functions = (0..20).map(|it| format!("double f{unit}_{it}(int n) {{ double s = 0; while (n--) s += sin(n * {it}) + printf(\"%d\", n); return s; }}\n"));
        sandbox.write(
            format!("{unit}.c"),
            format!(
                "#include <math.h>\n#include <pthread.h>\n#include <stdio.h>\n{}",
                String::from_iter(functions)
            ),
        );
    }
    // Each unit waits for a token, so that the build cannot end before the last reload.
    let build = r#"for unit in $(seq 0 23); do
            until [ -e "$OUT/token$((unit / 2))" ]; do sleep 0.01; done
            echo $unit
            "$TOOLS/bin/gcc" -B "$TOOLS/bin" -nostdinc -isystem "$TOOLS/own" -isystem "$TOOLS/include" -O2 -c $unit.c -o "$OUT/$unit.o"
        done"#;
    let start = |tools: &std::path::Path, out: &str| {
        sandbox
            .spawn(sandbox.program("sh").args(["-ec", build]).env("TOOLS", tools).env("OUT", out))
    };
    (0..12).for_each(|token| drop(sandbox.write(format!("plain/token{token}"), "")));
    start(&sandbox.path("tools"), "plain").wait().ok();

    let id = sandbox.put_tree("tools");
    for (out, flags, tree) in [("alone", &["--tree", &id][..], ""), ("whole", &[], &*id)] {
        let mount = sandbox.mount(flags);
        let (_hold, mut job) =
            (std::fs::File::open(mount.path(tree)).unwrap(), start(&mount.path(tree), out));
        for token in 0..12 {
            sandbox.write(format!("{out}/token{token}"), "");
            eventually("a compiler runs", || {
                job.stdout_so_far().lines().count() > 2 * token || !job.is_running()
            });
            if token < 10 {
                mount.reload().ok();
                evict_all(&sandbox);
            }
        }
        job.wait().ok();
        sandbox.shell(&format!("diff -r plain {out}")).ok();
    }
}
