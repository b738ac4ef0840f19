//! What scopes cost: on a hit, on a miss at 20 ms, and when there are many.

use crate::far::Far;
use crate::servers::Nginx;
use crate::support::{Client, Sandbox};
use crate::timing::{can_run, report, rounds, timed};

const ROUNDS: usize = 15;
const DEEP: &str = "org/app/pr-7";

pub fn run(sandbox: &Sandbox) {
    if !can_run("Scopes", &["nginx"]) {
        return;
    }
    sandbox.write("out", "bytes");
    let hits = |tool: Client| {
        move || timed(|| (0..500).for_each(|_| drop(tool.get("/keys/tool/key").unwrap())))
    };
    let restores = |host: Sandbox, scope: &'static str| {
        move || {
            timed(|| {
                (0..20)
                    .for_each(|_| drop(host.run(&["restore", "key", "out", "--scope", scope]).ok()))
            })
        }
    };
    let [(many, at_many), (few, at_few)] = [10_000, 10].map(|count| {
        let host = sandbox.with_store(format!("scopes{count}"));
        host.configure("sync", "false");
        let server = host.serve(&[]);
        for scope in (2..count)
            .map(|number| format!("org/app/branch-{number}"))
            .chain(["/", DEEP].map(String::from))
        {
            host.run(&["save", "key", "out", "--scope", &scope]).ok();
            server
                .with_token(&host.token(&["--scope", &scope]))
                .put("/keys/tool/key", "bytes")
                .is(200);
        }
        (host, server)
    });
    let deep =
        |host: &Sandbox, server: &Client| hits(server.with_token(&host.token(&["--scope", DEEP])));
    let [among_many, own, root] = rounds(
        ROUNDS,
        [&mut deep(&many, &at_many), &mut deep(&few, &at_few), &mut hits(at_few.clone())],
    );
    report("A tool's hit in its own scope", &own, "in /", &root, Some(1.1));
    report("The same among 10,000 scopes", &among_many, "10 scopes", &own, Some(1.1));
    let [among_many, own, root] = rounds(
        ROUNDS,
        [&mut restores(many, DEEP), &mut restores(few.clone(), DEEP), &mut restores(few, "/")],
    );
    report("A restore from its own scope", &own, "from /", &root, Some(1.1));
    report("The same among 10,000 scopes", &among_many, "10 scopes", &own, Some(1.1));

    let nginx = Nginx::start();
    let far = Far::nginx(sandbox, &nginx);
    let miss = |scope: &'static str| {
        let far = &far;
        move || {
            let host = far.host("scopes");
            timed(|| host.run(&["restore", "key", "in", "--scope", scope]).exits(1))
        }
    };
    let [three, one] = rounds(ROUNDS, [&mut miss("app/pr-7"), &mut miss("/")]);
    report("A miss through three scopes at 20 ms", &three, "through one", &one, Some(1.3));
}
