//! Real MinIO, nginx and Azurite, run as children. `.ci/install` installs them.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use super::DEADLINE;

/// A server's process and its scratch directory.
struct Server {
    address: SocketAddr,
    directory: PathBuf,
    child: Option<Child>,
}

impl Server {
    fn prepare(name: &str) -> Self {
        super::isolate();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let name = format!("digestfs-{name}-{}-{}", std::process::id(), address.port());
        let directory = env::temp_dir().join(name);
        fs::create_dir(&directory).unwrap();
        Self { address, directory, child: None }
    }

    fn run(&mut self, command: &mut Command) {
        let log = File::create(self.directory.join("log")).unwrap();
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        let child = command.current_dir(&self.directory).spawn().unwrap_or_else(|cause| {
            panic!("cannot run {:?}: {cause}; run .ci/install and set PATH", command.get_program())
        });
        self.child = Some(child);
        let address = self.address;
        self.await_until(|| TcpStream::connect(address).is_ok());
    }

    fn shell(&self, script: &str) {
        let output = Command::new("sh").args(["-ec", script]).current_dir(&self.directory).output();
        let output = output.unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    }

    fn await_until(&mut self, ready: impl Fn() -> bool) {
        let start = Instant::now();
        while !ready() {
            let exited = self.child.as_mut().unwrap().try_wait().unwrap().is_some();
            if exited || start.elapsed() > DEADLINE {
                let log = fs::read_to_string(self.directory.join("log")).unwrap_or_default();
                panic!("the server did not become ready:\n{log}");
            }
            thread::sleep(Duration::from_millis(50));
        }
    }

    fn url(&self) -> String {
        format!("http://{}", self.address)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill();
            let _ = child.wait();
        }
        let _ = fs::remove_dir_all(&self.directory);
    }
}

/// MinIO with one empty bucket.
pub struct Minio(Server);

impl Minio {
    pub const BUCKET: &str = "cache";
    pub const KEY: &str = "testkey";
    pub const SECRET: &str = "testsecret";

    pub fn start() -> Self {
        Self::run(Server::prepare("minio"))
    }

    /// With a certificate from an authority of its own, whose file it also gives.
    pub fn start_with_tls() -> (Self, PathBuf) {
        let server = Server::prepare("minio");
        server.shell(
            "mkdir certs; key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
            openssl req -x509 $key -subj /CN=authority -keyout ca.key -out ca.pem
            openssl req -x509 $key -subj /CN=minio -CA ca.pem -CAkey ca.key \\
                -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1 \\
                -keyout certs/private.key -out certs/public.crt",
        );
        let authority = server.directory.join("ca.pem");
        (Self::run(server), authority)
    }

    /// Makes a bucket that keeps every object for a day.
    pub fn make_locked_bucket(&self, name: &str) {
        let rule = "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled><Rule>\
            <DefaultRetention><Mode>GOVERNANCE</Mode><Days>1</Days></DefaultRetention></Rule>\
            </ObjectLockConfiguration>";
        let (url, key, secret) = (self.endpoint(), Self::KEY, Self::SECRET);
        self.0.shell(&format!(
            "put() {{ curl -fsS --noproxy '*' -X PUT --aws-sigv4 aws:amz:us-east-1:s3 -u {key}:{secret} \\
                -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' \"$@\"; }}
            put -H 'x-amz-bucket-object-lock-enabled: true' {url}/{name}
            put --data-binary '{rule}' '{url}/{name}?object-lock='"
        ));
    }

    fn run(mut server: Server) -> Self {
        // A directory that is there at the first start becomes a bucket.
        fs::create_dir_all(server.directory.join("data").join(Self::BUCKET)).unwrap();
        let mut command = Command::new("minio");
        command
            .args(["server", "--certs-dir", "certs", "--address", &server.address.to_string()])
            .arg(server.directory.join("data"))
            .envs([("MINIO_ROOT_USER", Self::KEY), ("MINIO_ROOT_PASSWORD", Self::SECRET)])
            .envs(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"].map(|n| (n, "off")));
        server.run(&mut command);
        // It listens well before it serves, and prints its endpoint once it does.
        let log = server.directory.join("log");
        server.await_until(|| fs::read_to_string(&log).is_ok_and(|log| log.contains("API: http")));
        Self(server)
    }

    pub fn endpoint(&self) -> String {
        self.0.url()
    }

    /// The variables with which a client reaches it.
    pub fn environment(&self) -> [(&'static str, String); 3] {
        [
            ("AWS_ENDPOINT_URL_S3", self.endpoint()),
            ("AWS_ACCESS_KEY_ID", Self::KEY.into()),
            ("AWS_SECRET_ACCESS_KEY", Self::SECRET.into()),
        ]
    }
}

/// nginx as a WebDAV store, which takes any bytes under any path.
pub struct Nginx(Server);

impl Nginx {
    /// Where Debian's `libnginx-mod-http-dav-ext` puts it.
    pub const LISTING_MODULE: &str = "/usr/lib/nginx/modules/ngx_http_dav_ext_module.so";

    pub fn start() -> Self {
        Self::run("", "dav_methods PUT;")
    }

    /// With as much of WebDAV as rclone needs.
    pub fn start_with_listings() -> Self {
        let module = format!("load_module {};", Self::LISTING_MODULE);
        Self::run(&module, "dav_methods PUT MKCOL; dav_ext_methods PROPFIND OPTIONS;")
    }

    fn run(module: &str, methods: &str) -> Self {
        let mut server = Server::prepare("nginx");
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        // Without a master there is one process to kill, and it keeps the test's user.
        let configuration = format!(
            "{module} daemon off; master_process off; pid pid; error_log stderr;
             events {{ worker_connections 1000; }}
             http {{ access_log off; sendfile on; {temporary} server {{
                 listen {}; root data;
                 {methods} create_full_put_path on; client_max_body_size 0;
             }} }}",
            server.address
        );
        fs::write(server.directory.join("nginx.conf"), configuration).unwrap();
        fs::create_dir(server.directory.join("data")).unwrap();
        // Debian keeps /usr/sbin off the PATH of ordinary users.
        let program =
            if Path::new("/usr/sbin/nginx").exists() { "/usr/sbin/nginx" } else { "nginx" };
        let mut command = Command::new(program);
        command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(&server.directory);
        server.run(&mut command);
        Self(server)
    }

    /// `http://127.0.0.1:PORT`
    pub fn url(&self) -> String {
        self.0.url()
    }

    /// The directory that it serves.
    pub fn root(&self) -> PathBuf {
        self.0.directory.join("data")
    }
}

/// Azurite, with one empty container.
pub struct Azurite(Server);

impl Azurite {
    pub const CONTAINER: &str = "cache";
    pub const ACCOUNT: &str = "testaccount";
    pub const KEY: &str = "dGVzdHNlY3JldA==";

    pub fn start() -> Self {
        let (mut server, account, key) = (Server::prepare("azurite"), Self::ACCOUNT, Self::KEY);
        let mut command = Command::new("azurite-blob");
        command
            .args(["--blobHost", "127.0.0.1", "--blobPort", &server.address.port().to_string()])
            .args(["--disableTelemetry", "--skipApiVersionCheck", "--silent"])
            .env("AZURITE_ACCOUNTS", format!("{account}:{key}"));
        server.run(&mut command);
        let (url, path) = (server.url(), format!("{account}/{}", Self::CONTAINER));
        server.shell(&format!(
            r#"now=$(LC_ALL=C date -u '+%a, %d %b %Y %T GMT')
            signature=$(printf 'PUT\n\n\n\n\n\n\n\n\n\n\n\nx-ms-date:%s\nx-ms-version:2021-08-06\n/{account}/{path}\nrestype:container' "$now" |
                openssl dgst -sha256 -binary -hmac "$(echo {key} | base64 -d)" | base64)
            curl -fsS --noproxy '*' -X PUT -H "x-ms-date: $now" -H 'x-ms-version: 2021-08-06' \
                -H "Authorization: SharedKey {account}:$signature" '{url}/{path}?restype=container'"#
        ));
        Self(server)
    }

    pub fn endpoint(&self) -> String {
        format!("{}/{}", self.0.url(), Self::ACCOUNT)
    }

    pub fn connection_string(&self) -> String {
        let (account, key, endpoint) = (Self::ACCOUNT, Self::KEY, self.endpoint());
        format!(
            "DefaultEndpointsProtocol=http;AccountName={account};AccountKey={key};BlobEndpoint={endpoint};"
        )
    }
}
