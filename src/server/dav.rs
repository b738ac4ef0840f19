//! As much of WebDAV as sccache needs: every directory exists, and can be made again.

use http::{Method, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::target::{Item, Target};
use super::{Refusal, Reply, Visit, reply};
use crate::clock;

/// What means something in XML. In an address, it can be spelt another way.
const MARKUP: &AsciiSet = &CONTROLS.add(b'<').add(b'>').add(b'&');

impl Visit {
    pub(super) async fn dav(
        &self,
        method: &Method,
        target: Target,
        path: &str,
    ) -> Result<Reply, Refusal> {
        let properties = match (method.as_str(), target) {
            ("MKCOL", Target::Collection | Target::Item(Item::Key(..))) => {
                return Ok(reply::empty(StatusCode::CREATED));
            }
            ("PROPFIND", Target::Collection) => "<resourcetype><collection/></resourcetype>".into(),
            ("PROPFIND", Target::Item(item @ Item::Key(..))) => {
                let found = self.run(move |visit| visit.find(&item, false)).await;
                let (content, _) = found.ok().flatten().ok_or_else(Refusal::missing)?;
                format!("<resourcetype/><getcontentlength>{}</getcontentlength>", content.size())
            }
            _ => {
                return Err(Refusal::new(
                    StatusCode::METHOD_NOT_ALLOWED,
                    "this route does not take that method",
                ));
            }
        };
        let (path, now) =
            (utf8_percent_encode(path, MARKUP), httpdate::fmt_http_date(clock::now()));
        let text = format!(
            "<?xml version=\"1.0\" encoding=\"utf-8\"?>\n<multistatus xmlns=\"DAV:\"><response><href>{path}</href>\
             <propstat><prop>{properties}<getlastmodified>{now}</getlastmodified></prop>\
             <status>HTTP/1.1 200 OK</status></propstat></response></multistatus>\n"
        );
        Ok(reply(StatusCode::MULTI_STATUS, "application/xml; charset=utf-8", text))
    }
}
