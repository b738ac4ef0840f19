//! Reloads, and TLS.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::support::grpc::chunks;
use crate::support::{Blob, Client, KIB, MIB, Sandbox};

#[test]
fn a_reload_fails_no_call_and_ends_no_hold() {
    let test = Sandbox::begin();
    let mount = test.mount(&["--listen", "127.0.0.1:0"]);
    let (grpc, held, is_over) = (
        Client::of(&mount.log(), &test.token(&[])).grpc(),
        Blob::of("held"),
        AtomicBool::new(false),
    );
    grpc.invoking("build").put_all(std::slice::from_ref(&held)).unwrap();
    std::thread::scope(|scope| {
        for client in 0..3 {
            let (grpc, is_over) = (&grpc, &is_over);
            scope.spawn(move || {
                for blob in (0..)
                    .map(|seed| Blob::seeded(3 * seed + client, 300 * KIB))
                    .take_while(|_| !is_over.load(Relaxed))
                {
                    grpc.write(chunks(&blob.resource(false), &blob.bytes, 16 * KIB)).unwrap();
                    assert!(grpc.read(blob.resource(false), 0, 0).unwrap() == blob.bytes);
                }
            });
        }
        let codes = [(); 8].map(|()| mount.reload().code);
        is_over.store(true, Relaxed);
        assert_eq!(codes, [0; 8]);
    });
    test.run(&["gc", "--max-size", "0"]).ok();
    assert!(test.stores(&held));
}

const CERTIFY: &str = "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
    $new -subj /CN=authority -keyout ca.key -out ca.pem
    $new -subj /CN=cache -CA ca.pem -CAkey ca.key -keyout key.pem -out cert.pem -addext basicConstraints=CA:FALSE \
        -addext subjectAltName=IP:127.0.0.1,IP:192.0.2.1";

#[test]
#[ignore = "needs openssl, curl and BuildStream's Python"]
fn tls_serves_both_protocols_and_other_hosts() {
    let (test, blob) = (Sandbox::begin(), Blob::seeded(1, 3 * MIB));
    test.shell(CERTIFY).ok();
    for (flags, words) in [
        (["cert.pem", "ca.key"], "for the key"),
        (["absent", "key.pem"], "absent"),
        (["cert.pem", "cert.pem"], "the key in"),
    ] {
        test.run(&[
            "serve",
            "--listen",
            "127.0.0.1:0",
            "--tls-cert",
            flags[0],
            "--tls-key",
            flags[1],
        ])
        .exits(2)
        .says(words);
    }
    let (server, token) =
        (test.serve(&["--tls-cert", "cert.pem", "--tls-key", "key.pem"]), test.token(&[]));
    let (host, url) = (
        test.with_store("host").with_variable("SSL_CERT_FILE", test.path("ca.pem").display()),
        format!("https://{}", server.address),
    );
    host.configure("remote", &url);
    host.with_variable("DIGESTFS_TOKEN", &token).run_with_input(&["put", "-"], &blob.bytes).ok();
    for version in ["--http1.1", "--http2"] {
        let get =
            format!("curl -fsS {version} --cacert ca.pem -u any:{token} {url}/cas/{}", blob.hex);
        assert!(test.shell(&get).ok().bytes == blob.bytes);
    }
    let script = format!(
        "import grpc, sys\nfrom buildstream._protos.google.bytestream import bytestream_pb2 as m, bytestream_pb2_grpc as s\n\
         channel = grpc.secure_channel('{}', grpc.ssl_channel_credentials(open('ca.pem', 'rb').read()))\n\
         for it in s.ByteStreamStub(channel).Read(m.ReadRequest(resource_name='{token}/{}')): sys.stdout.buffer.write(it.data)",
        server.address,
        blob.resource(false)
    );
    let mut python =
        test.program(std::env::var_os("DIGESTFS_BUILDSTREAM_PYTHON").expect("run .ci/install"));
    assert!(test.spawn(python.args(["-c", &script])).wait().ok().bytes == blob.bytes);
    server.put("/keys/a/b", "in clear, on loopback").is(200);
}

#[test]
#[ignore = "needs root, openssl, curl and ip"]
fn beyond_loopback_plain_text_is_pointed_out_and_with_tls_refused() {
    let test = Sandbox::begin();
    test.shell(CERTIFY).ok();
    // In a network of its own, which leads nowhere.
    let script = r#"ip link set lo up; ip address add 192.0.2.1/32 dev lo
        for tls in '' '--tls-cert cert.pem --tls-key key.pem'; do
            digestfs serve --listen 192.0.2.1:7380 $tls & server=$!
            digestfs env turbo | grep API; digestfs status | grep ^server | sed 's/, process.*//'
            curl -so /dev/null -w '%{http_code}\n' http://192.0.2.1:7380/keys/a/b; kill $server; wait
        done"#;
    let outcome = test.spawn(test.program("unshare").args(["-n", "sh", "-ec", script])).wait().ok();
    let due = "export TURBO_API='http://192.0.2.1:7380'\nserver    http://192.0.2.1:7380, in clear beyond this host\n401\n\
               export TURBO_API='https://192.0.2.1:7380'\nserver    https://192.0.2.1:7380\n426\n";
    assert_eq!((&*outcome.stdout, outcome.stderr.matches("in clear").count()), (due, 1));
}
