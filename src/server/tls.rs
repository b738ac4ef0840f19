//! The server's certificate.

use std::ffi::OsString;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

use crate::error::{Result, err};

/// Absolute paths of PEM files. Each worker reads them, so a reload takes a renewed certificate.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Tls {
    pub certificates: OsString,
    pub key: OsString,
}

impl Tls {
    pub fn load(&self) -> Result<TlsAcceptor> {
        let Self { certificates, key } = self;
        let chain = CertificateDer::pem_file_iter(certificates).and_then(Iterator::collect);
        let chain = chain.map_err(|cause| {
            err!(Invalid, "cannot read the certificates in {certificates:?}: {cause}")
        })?;
        let secret = PrivateKeyDer::from_pem_file(key).map_err(|cause| {
            err!(
                Invalid,
                "cannot read the key in {key:?}: {cause}; give a PEM file without a passphrase"
            )
        })?;
        #[allow(deprecated, reason = "the other provider needs CMake to build")]
        let builder =
            ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let mut config = (builder.with_safe_default_protocol_versions())
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret))
            .map_err(|cause| {
                err!(
                    Invalid,
                    "{certificates:?} has no PEM certificate for the key in {key:?}: {cause}"
                )
            })?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Arc::new(config).into())
    }
}
