//! Communication between ranks: the process group, tensor collectives and the halo exchange.

mod communicator;
mod group;
mod halo;
mod nccl;
mod nccl_api;
mod reducer;

pub use communicator::Communicator;
pub use group::{CollectiveBackend, ProcessGroup};
pub use halo::{HaloExchange, HaloPlan, Transfer};
pub use reducer::GradientReducer;
