//! Building batches in a store on the same host, through a Unix socket and shared memory.

mod connection;
mod session;
mod stores;

pub(crate) use session::LocalSession;
pub(crate) use stores::LocalStores;
