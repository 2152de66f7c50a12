//! The failures of a connection, and their conversion from QUIC's errors.

use std::time::Duration;

use bpb_wire::frame::FrameError;

/// A connection that receives nothing for this long, not even a keep-alive, is considered lost.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(3);

/// A failure on a connection to a store or to another rank.
#[derive(Clone, Debug, thiserror::Error)]
pub enum TransportError {
    /// The peer sent nothing for this many seconds.
    #[error("no answer in {0} seconds\n  help: check that it is running and that UDP reaches it")]
    TimedOut(u64),

    /// One side failed to authenticate the other.
    #[error("wrong key: {0}\n  help: every host needs keys from the same `bpb cluster init`")]
    WrongKey(String),

    /// The connection closed, for this reason.
    #[error("connection lost: {0}")]
    ConnectionLost(String),

    /// The peer sent an invalid frame.
    #[error(transparent)]
    Frame(#[from] FrameError),

    /// The peer sent a valid reply of the wrong kind or size.
    #[error("the reply does not match the request")]
    UnexpectedReply,

    /// The peer reported a permanent failure with this message.
    #[error("{0}")]
    Rejected(String),

    /// The peer reported a transient failure with this message.
    #[error("{0}")]
    Unavailable(String),

    /// The peer kept the connection alive, but made no progress for this many seconds.
    #[error("the connection is open, but a request made no progress for {0} seconds")]
    Stalled(u64),
}

impl TransportError {
    /// Returns whether the failure may be transient, so that a retry may succeed.
    pub fn is_retryable(&self) -> bool {
        matches!(self, Self::TimedOut(_) | Self::ConnectionLost(_) | Self::Unavailable(_))
    }
}

#[cfg(feature = "quinn")]
impl From<quinn::ConnectionError> for TransportError {
    fn from(error: quinn::ConnectionError) -> Self {
        // QUIC reports TLS alerts as the codes 0x100 to 0x1ff.
        let is_tls = |code: quinn::TransportErrorCode| u64::from(code) >> 8 == 1;
        match error {
            quinn::ConnectionError::TimedOut => Self::TimedOut(IDLE_TIMEOUT.as_secs()),
            quinn::ConnectionError::TransportError(error) if is_tls(error.code) => {
                Self::WrongKey(format!("its certificate is not trusted here ({})", error.reason))
            }
            quinn::ConnectionError::ConnectionClosed(close) if is_tls(close.error_code) => {
                Self::WrongKey(format!(
                    "it does not trust our certificate ({})",
                    String::from_utf8_lossy(&close.reason)
                ))
            }
            quinn::ConnectionError::ApplicationClosed(close) => {
                Self::ConnectionLost(String::from_utf8_lossy(&close.reason).into())
            }
            error => Self::ConnectionLost(error.to_string()),
        }
    }
}

#[cfg(feature = "quinn")]
impl From<std::io::Error> for TransportError {
    fn from(error: std::io::Error) -> Self {
        let inner = error.get_ref();
        match (
            inner.and_then(|source| source.downcast_ref()),
            inner.and_then(|source| source.downcast_ref()),
        ) {
            (Some(quinn::ReadError::ConnectionLost(cause)), _)
            | (_, Some(quinn::WriteError::ConnectionLost(cause))) => cause.clone().into(),
            _ => match error.kind() {
                std::io::ErrorKind::UnexpectedEof => FrameError::Truncated.into(),
                std::io::ErrorKind::WouldBlock => Self::TimedOut(IDLE_TIMEOUT.as_secs()),
                _ => Self::ConnectionLost(error.to_string()),
            },
        }
    }
}
