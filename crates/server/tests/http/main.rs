//! The server's guards, limits and life cycle, over real sockets and with tiny models.

mod audio;
mod client;
mod guards;
mod life;
mod limits;
mod media;
mod translation;
