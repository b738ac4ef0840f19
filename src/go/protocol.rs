//! The messages of `GOCACHEPROG`: JSON, one a line. The body of a put follows as a string in base64.

use std::io::{self, BufRead, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use base64::read::DecoderReader;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::digest::{Blob, CHUNK, Hasher};
use crate::error::{Context, Error, Result, err};
use crate::names::ToolKey;

const MAX_LINE: u64 = 64 << 10;

pub(super) struct Request {
    pub id: i64,
    pub command: Command,
}

pub(super) enum Command {
    Get(ToolKey),
    Put { key: ToolKey, body: NamedTempFile, blob: Blob },
    Close,
    Invalid(Error),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct WireRequest {
    #[serde(rename = "ID")]
    id: i64,
    command: String,
    #[serde(rename = "ActionID")]
    action: Option<String>,
    #[serde(rename = "OutputID")]
    output: Option<String>,
    body_size: u64,
}

pub(super) struct Requests<'a, R> {
    input: R,
    /// Where bodies go.
    directory: &'a Path,
}

impl<'a, R: BufRead> Requests<'a, R> {
    pub fn new(input: R, directory: &'a Path) -> Self {
        Self { input, directory }
    }

    pub fn next(&mut self) -> Result<Option<Request>> {
        let mut line = Vec::new();
        while line.trim_ascii().is_empty() {
            line.clear();
            let read = self.input.by_ref().take(MAX_LINE).read_until(b'\n', &mut line);
            if read.cannot(|| "read Go's request")? == 0 {
                return Ok(None);
            }
        }
        let wire: WireRequest = serde_json::from_slice(&line).map_err(|cause| {
            err!(Invalid, "this is no request of Go's: {cause}; `digestfs env go` shows how Go is to start go-cache")
        })?;
        let decode = |text: &Option<String>| BASE64_STANDARD.decode(text.as_deref()?).ok();
        let key = ToolKey::new("go", &const_hex::encode(decode(&wire.action).unwrap_or_default()));
        let command = match &*wire.command {
            "get" => key.map(Command::Get),
            "put" => {
                let (body, blob) =
                    self.body(wire.body_size).cannot(|| "read the body of Go's request")?;
                match decode(&wire.output).is_none_or(|output| output == blob.digest.as_bytes()) {
                    true => key.map(|key| Command::Put { key, body, blob }),
                    false => Err(err!(Mismatch, "the body does not hash to its OutputID")),
                }
            }
            "close" => Ok(Command::Close),
            other => Err(err!(Invalid, "there is no command {other:?}")),
        };
        Ok(Some(Request { id: wire.id, command: command.unwrap_or_else(Command::Invalid) }))
    }

    fn body(&mut self, size: u64) -> io::Result<(NamedTempFile, Blob)> {
        let (file, mut hasher) = (NamedTempFile::new_in(self.directory)?, Hasher::default());
        if size > 0 {
            self.input.skip_until(b'"')?;
            let text = self.input.by_ref().take(size.div_ceil(3).saturating_mul(4));
            let mut out = BufWriter::with_capacity(size.min(CHUNK as u64) as usize, file.as_file());
            io::copy(&mut DecoderReader::new(text, &BASE64_STANDARD), &mut out)
                .and_then(|_| out.flush())?;
            hasher.catch_up(file.as_file(), u64::MAX)?;
            if self.input.skip_until(b'"')? != 1 || hasher.len() != size {
                return Err(io::Error::other("it does not have the size that was given"));
            }
        }
        Ok((file, hasher.blob()))
    }
}

#[derive(Default, Serialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Response {
    #[serde(rename = "ID")]
    id: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    err: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    known_commands: Option<[&'static str; 3]>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    miss: bool,
    #[serde(flatten)]
    output: Option<Output>,
    #[serde(skip_serializing_if = "Option::is_none")]
    disk_path: Option<PathBuf>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Output {
    #[serde(rename = "OutputID")]
    id: String,
    size: u64,
    time: String,
}

impl Response {
    pub fn to(id: i64) -> Self {
        Self { id, ..Self::default() }
    }

    pub fn greeting() -> Self {
        Self { known_commands: Some(["get", "put", "close"]), ..Self::to(0) }
    }

    pub fn miss(id: i64) -> Self {
        Self { miss: true, ..Self::to(id) }
    }

    pub fn failed(id: i64, error: &Error) -> Self {
        Self { err: Some(error.to_string()), ..Self::to(id) }
    }

    pub fn stored(id: i64, path: PathBuf) -> Self {
        Self { disk_path: Some(path), ..Self::to(id) }
    }

    pub fn hit(id: i64, Blob { digest, size }: Blob, time: String, path: PathBuf) -> Self {
        let output = Output { id: BASE64_STANDARD.encode(digest.as_bytes()), size, time };
        Self { output: Some(output), ..Self::stored(id, path) }
    }

    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let mut line = serde_json::to_vec(self)?;
        line.push(b'\n');
        out.write_all(&line).and_then(|()| out.flush())
    }
}
