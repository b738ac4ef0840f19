//! A client of the Remote Execution API's cache, made of the generated stubs.

use base64::Engine;
pub use bazel_remote_apis::build::bazel::remote::execution::v2 as api;
pub use bazel_remote_apis::google::bytestream;
use prost::Message;
use tonic::transport::Channel;
use tonic::{Request, Status};

use self::api::action_cache_client::ActionCacheClient;
use self::api::content_addressable_storage_client::ContentAddressableStorageClient as Cas;
use self::bytestream::byte_stream_client::ByteStreamClient;
use super::{Blob, Client};

#[derive(Clone)]
pub struct Grpc {
    pub runtime: std::sync::Arc<tokio::runtime::Runtime>,
    pub channel: Channel,
    token: Option<String>,
    invocation: String,
}

impl Client {
    pub fn grpc(&self) -> Grpc {
        let token =
            self.headers.split_once("Bearer ").map(|it| it.1.lines().next().unwrap().into());
        Grpc { token, ..Grpc::connect(&self.url()) }
    }
}

impl Blob {
    pub fn digest(&self) -> api::Digest {
        api::Digest { hash: self.hex.clone(), size_bytes: self.bytes.len() as i64 }
    }

    /// As a resource's name ends.
    pub fn resource(&self, is_zstd: bool) -> String {
        format!(
            "{}/{}/{}",
            if is_zstd { "compressed-blobs/zstd" } else { "blobs" },
            self.hex,
            self.bytes.len()
        )
    }
}

pub fn result_of(outputs: &[Blob]) -> api::ActionResult {
    let file = |blob: &Blob| api::OutputFile {
        path: blob.hex.clone(),
        digest: Some(blob.digest()),
        ..Default::default()
    };
    api::ActionResult { output_files: outputs.iter().map(file).collect(), ..Default::default() }
}

/// As Bazel sends them, with the name only in the first.
pub fn chunks(resource: &str, bytes: &[u8], size: usize) -> Vec<bytestream::WriteRequest> {
    let message = |start: usize| bytestream::WriteRequest {
        resource_name: if start == 0 {
            format!("uploads/{:x}/{resource}", fastrand::u64(..))
        } else {
            String::new()
        },
        write_offset: start as i64,
        finish_write: start + size >= bytes.len(),
        data: bytes[start..bytes.len().min(start + size)].into(),
    };
    (0..bytes.len().max(1)).step_by(size).map(message).collect()
}

impl Grpc {
    pub fn connect(url: &str) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let endpoint = Channel::from_shared(url.to_owned())
            .unwrap()
            .initial_stream_window_size(4 << 20)
            .initial_connection_window_size(64 << 20);
        let channel = runtime.block_on(async { endpoint.connect_lazy() });
        Self { runtime: runtime.into(), channel, token: None, invocation: String::new() }
    }

    pub fn invoking(&self, id: &str) -> Self {
        Self { invocation: id.into(), ..self.clone() }
    }

    pub fn request<T>(&self, message: T) -> Request<T> {
        let mut headers = http::HeaderMap::new();
        let metadata = api::RequestMetadata {
            tool_invocation_id: self.invocation.clone(),
            ..Default::default()
        };
        let metadata = base64::prelude::BASE64_STANDARD.encode(metadata.encode_to_vec());
        headers.insert(
            "build.bazel.remote.execution.v2.requestmetadata-bin",
            metadata.parse().unwrap(),
        );
        self.token.as_ref().map(|token| {
            headers.insert("authorization", format!("Bearer {token}").parse().unwrap())
        });
        Request::from_parts(
            tonic::metadata::MetadataMap::from_headers(headers),
            Default::default(),
            message,
        )
    }

    pub fn wait<T>(
        &self,
        call: impl Future<Output = Result<tonic::Response<T>, Status>>,
    ) -> Result<T, Status> {
        self.runtime.block_on(call).map(tonic::Response::into_inner)
    }

    pub fn cas(&self) -> Cas<Channel> {
        Cas::new(self.channel.clone())
    }

    pub fn streams(&self) -> ByteStreamClient<Channel> {
        ByteStreamClient::new(self.channel.clone())
    }

    pub fn capabilities(&self, instance_name: &str) -> Result<api::ServerCapabilities, Status> {
        let request =
            self.request(api::GetCapabilitiesRequest { instance_name: instance_name.into() });
        self.wait(
            api::capabilities_client::CapabilitiesClient::new(self.channel.clone())
                .get_capabilities(request),
        )
    }

    pub fn missing(&self, blob_digests: Vec<api::Digest>) -> Result<Vec<api::Digest>, Status> {
        let request =
            self.request(api::FindMissingBlobsRequest { blob_digests, ..Default::default() });
        Ok(self.wait(self.cas().find_missing_blobs(request))?.missing_blob_digests)
    }

    /// Gives each entry's code.
    pub fn update(
        &self,
        requests: Vec<api::batch_update_blobs_request::Request>,
    ) -> Result<Vec<i32>, Status> {
        let request = self.request(api::BatchUpdateBlobsRequest { requests, ..Default::default() });
        Ok(self
            .wait(self.cas().batch_update_blobs(request))?
            .responses
            .into_iter()
            .map(|it| it.status.unwrap_or_default().code)
            .collect())
    }

    pub fn put_all(&self, blobs: &[Blob]) -> Result<Vec<i32>, Status> {
        let entry = |it: &Blob| api::batch_update_blobs_request::Request {
            digest: Some(it.digest()),
            data: it.bytes.clone(),
            compressor: 0,
        };
        self.update(blobs.iter().map(entry).collect())
    }

    pub fn get_all(
        &self,
        digests: Vec<api::Digest>,
        is_zstd: bool,
    ) -> Result<Vec<api::batch_read_blobs_response::Response>, Status> {
        let acceptable_compressors = vec![i32::from(is_zstd)];
        let request = self.request(api::BatchReadBlobsRequest {
            digests,
            acceptable_compressors,
            ..Default::default()
        });
        Ok(self.wait(self.cas().batch_read_blobs(request))?.responses)
    }

    /// Gives the committed size.
    pub fn write(&self, messages: Vec<bytestream::WriteRequest>) -> Result<i64, Status> {
        Ok(self
            .wait(self.streams().write(self.request(futures_util::stream::iter(messages))))?
            .committed_size)
    }

    pub async fn read_with(
        &self,
        request: bytestream::ReadRequest,
        mut take: impl FnMut(Vec<u8>),
    ) -> Result<(), Status> {
        let mut messages = self.streams().read(self.request(request)).await?.into_inner();
        while let Some(message) = messages.message().await? {
            take(message.data);
        }
        Ok(())
    }

    pub fn read(
        &self,
        resource_name: String,
        read_offset: i64,
        read_limit: i64,
    ) -> Result<Vec<u8>, Status> {
        let (request, mut bytes) =
            (bytestream::ReadRequest { resource_name, read_offset, read_limit }, Vec::new());
        self.runtime.block_on(self.read_with(request, |data| bytes.extend(data))).map(|()| bytes)
    }

    pub fn get_result(&self, action: &Blob) -> Result<api::ActionResult, Status> {
        let request = self.request(api::GetActionResultRequest {
            action_digest: Some(action.digest()),
            ..Default::default()
        });
        self.wait(ActionCacheClient::new(self.channel.clone()).get_action_result(request))
    }

    pub fn set_result(
        &self,
        action: &Blob,
        result: &api::ActionResult,
    ) -> Result<api::ActionResult, Status> {
        let (action_digest, action_result) = (Some(action.digest()), Some(result.clone()));
        let request = self.request(api::UpdateActionResultRequest {
            action_digest,
            action_result,
            ..Default::default()
        });
        self.wait(ActionCacheClient::new(self.channel.clone()).update_action_result(request))
    }

    pub fn tree(
        &self,
        root: &Blob,
        page_size: i32,
        page_token: &str,
    ) -> Result<Vec<api::GetTreeResponse>, Status> {
        let request = api::GetTreeRequest {
            root_digest: Some(root.digest()),
            page_size,
            page_token: page_token.into(),
            ..Default::default()
        };
        let pages = self.wait(self.cas().get_tree(self.request(request)))?;
        self.runtime.block_on(futures_util::TryStreamExt::try_collect(pages))
    }
}
