//! Where a remote is. The text of an address may hold secrets, so it is never shown as given.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use url::{Position, Url};

use crate::error::{Error, Result, err};

/// `s3://bucket/prefix`, `az://container/prefix`, `http(s)://host/prefix` or `file:///directory`.
///
/// `Display` and `Debug` leave out the credentials and the query.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Address {
    shown: String,
    pub location: Location,
    pub login: Option<Login>,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Location {
    S3(Bucket),
    Azure(Bucket),
    Http(Url),
    Directory(PathBuf),
}

/// A bucket or a container, and the place in it.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Bucket {
    pub name: String,
    pub prefix: String,
}

/// The credentials of a URL, decoded.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Login {
    pub user: String,
    pub password: String,
}

impl Address {
    /// Whether both name one remote, whatever their credentials.
    pub fn is_same_place(&self, other: &Self) -> bool {
        self.shown.trim_end_matches('/') == other.shown.trim_end_matches('/')
    }

    pub fn has_credentials(&self) -> bool {
        self.login.is_some()
            || matches!(&self.location, Location::Http(url) if url.query().is_some())
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.len() > 4096 {
            return Err(invalid("it is longer than 4,096 bytes"));
        }
        let mut url = Url::parse(text).map_err(invalid)?;
        if !text.contains("://") || !url[Position::AfterScheme..].starts_with("://") {
            return Err(invalid("the scheme must be followed by ://"));
        }
        // An unescaped `/`, `?` or `#` in a password turns its start into the host and the port.
        if url.scheme() != "file" && url[Position::BeforePath..].contains('@') {
            return Err(invalid("it has an @ after the host (percent-encode the credentials)"));
        }
        if url.fragment().is_some() {
            return Err(invalid("it has a fragment (write # as %23)"));
        }
        let login = take_login(&mut url)?;
        let location = match url.scheme() {
            "http" | "https" => Location::Http(url.clone()),
            "s3" | "az" | "file" if url.query().is_some() => {
                return Err(invalid("only an HTTP remote takes a query"));
            }
            "s3" => Location::S3(bucket(&url)?),
            "az" => Location::Azure(bucket(&url)?),
            "file" => Location::Directory(
                url.to_file_path().map_err(|()| invalid("the directory is not absolute"))?,
            ),
            _ => return Err(invalid("the scheme is unknown")),
        };
        Ok(Self { shown: url[..Position::AfterPath].to_owned(), location, login })
    }
}

fn take_login(url: &mut Url) -> Result<Option<Login>> {
    if url.username().is_empty() && url.password().is_none() {
        return Ok(None);
    }
    let user = decode(url.username())?;
    let password = decode(url.password().unwrap_or_default())?;
    url.set_password(None)
        .and_then(|()| url.set_username(""))
        .map_err(|()| invalid("it cannot hold credentials"))?;
    Ok(Some(Login { user, password }))
}

fn bucket(url: &Url) -> Result<Bucket> {
    let bucket = url.host_str().unwrap_or_default().to_owned();
    if url.port().is_some() {
        return Err(invalid(
            "a bucket has no port (name the server in AWS_ENDPOINT_URL or AZURE_STORAGE_ENDPOINT)",
        ));
    }
    if !bucket.starts_with(|c: char| c.is_ascii_alphanumeric())
        || !bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    {
        return Err(invalid("the bucket's name is missing or malformed"));
    }
    let prefix = decode(url.path().trim_matches('/'))?;
    let malformed = |part: &str| matches!(part, "" | "." | "..") || part.contains(char::is_control);
    if !prefix.is_empty() && prefix.split('/').any(malformed) {
        return Err(invalid("the prefix has an empty or malformed part"));
    }
    Ok(Bucket { name: bucket, prefix })
}

fn decode(text: &str) -> Result<String> {
    Ok(percent_decode_str(text).decode_utf8().map_err(|_| invalid("it is not UTF-8"))?.into())
}

fn invalid(why: impl fmt::Display) -> Error {
    err!(Invalid, "the remote's address is not valid: {why}").cure(
        "use s3://BUCKET/PREFIX, az://CONTAINER/PREFIX, http(s)://HOST/PREFIX or file:///DIRECTORY",
    )
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shown)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
