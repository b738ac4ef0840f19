//! Real programs use trees in place, while a collector takes all that it can.

use std::time::Duration;

use super::races::under_gc;
use crate::support::{Blob, Sandbox};

/// Makes the directory `python`.
pub const GATHER_PYTHON: &str = r#"mkdir -p python/bin python/lib; cp -L /usr/bin/python3 python/bin/
    cp -a "$(/usr/bin/python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" python/lib/"#;

/// Runs `script` with `$TREE` at a mount of `directory`, and then at that tree in a mount of the
/// cache, where only an open directory holds it.
fn assert_prints_under_gc(sandbox: &Sandbox, directory: &str, script: &str, expected: &str) {
    let id = sandbox.put_tree(directory);
    let run_in = |tree: &std::path::Path| {
        let (user, bystander) =
            (sandbox.with_variable("TREE", tree.display()), Blob::of("bystander"));
        sandbox.put(&bystander);
        assert_eq!(under_gc(sandbox, || user.shell(script)).ok().stdout, expected);
        assert!(!sandbox.stores(&bystander));
    };
    let single = sandbox.mount(&["--tree", &id]);
    run_in(&single.root);
    single.unmount();
    let whole = sandbox.mount(&[]);
    let _open = std::fs::File::open(whole.path(&id)).unwrap();
    run_in(&whole.path(&id));
}

#[test]
#[ignore = "needs gcc and /usr/include"]
fn gcc_builds_a_program_from_mounted_headers() {
    let sandbox = Sandbox::begin_with_deadline(Duration::from_secs(400));
    let program = "#include <inttypes.h>\n#include <pthread.h>\n#include <stdio.h>
        int main(void) { printf(\"%\" PRId32 \"\\n\", INT32_MAX); }";
    sandbox.write("main.c", program);
    let script = r#"gcc -nostdinc -isystem "$(gcc -print-file-name=include)" -isystem "$TREE" \
            -isystem "$TREE/$(gcc -print-multiarch)" -MD main.c -o main
        grep -q "$TREE/stdio.h" main.d
        if grep /usr/include main.d; then exit 1; fi
        ./main"#;
    assert_prints_under_gc(&sandbox, "/usr/include", script, "2147483647\n");
}

#[test]
#[ignore = "needs /usr/bin/python3"]
fn python_runs_from_a_tree() {
    let sandbox = Sandbox::begin_with_deadline(Duration::from_secs(400));
    sandbox.shell(GATHER_PYTHON).ok();
    let program = "import _json, decimal, json, os, sys
for path in os.readlink('/proc/self/exe'), decimal.__file__, json.__file__, _json.__file__:
    assert path.startswith(os.environ['TREE']), path
print(json.dumps(str(decimal.Decimal(1) / 8)))";
    sandbox.write("main.py", program);
    let script = r#"PYTHONHOME=$TREE "$TREE/bin/python3" main.py"#;
    assert_prints_under_gc(&sandbox, "python", script, "\"0.125\"\n");
}
