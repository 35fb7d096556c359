//! The server's guards, limits and life cycle, over real sockets and with tiny models.

mod audio;
mod client;
mod clients;
mod embeddings;
mod guards;
mod images;
mod life;
mod limits;
mod log;
mod media;
mod sizes;
mod store;
mod translation;
