//! Another store as a source of a dataset's arrays.

use std::sync::Arc;

use bpb_core::Result;
use bpb_format::{ArrayId, ArraySource, Manifest};
use bpb_net::Peers;
use bpb_wire::{Request, StoreId};

use super::cluster::fetch_manifest_from;

/// The arrays that one store serves from its data directory.
pub(crate) struct PeerArraySource<'a> {
    /// The connections of the local store.
    pub peers: &'a Peers,
    /// The store to read from.
    pub store: StoreId,
}

impl ArraySource for PeerArraySource<'_> {
    fn read_manifest(&self) -> Result<Arc<Manifest>> {
        let connection = self.peers.get_connection(self.store);
        let manifest = self.peers.block_on(fetch_manifest_from(self.peers, connection));
        manifest.map(Arc::new).map_err(|error| connection.with_peer_context(error))
    }

    fn stream_array(
        &self,
        manifest: &Manifest,
        partition: usize,
        array: ArrayId,
        on_chunk: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let arrays = ArrayId::list_all(manifest.schema());
        let index =
            arrays.iter().position(|&other| other == array).expect("the schema has the array");
        let request = Request::File { partition: partition as u32, array: index as u32 };
        let mut remaining_bytes = manifest.array_bytes(partition, array) as usize;
        let connection = self.peers.get_connection(self.store);
        let add_context = |error| connection.with_peer_context(error);
        self.peers.block_on(async {
            let mut stream = connection.send_request(&request).await.map_err(add_context)?;
            while remaining_bytes > 0 {
                let payload = stream.read_payload(1, remaining_bytes).await.map_err(add_context)?;
                for chunk in payload.chunks() {
                    on_chunk(chunk)?;
                }
                remaining_bytes -= payload.total_bytes();
            }
            Ok(())
        })
    }
}
