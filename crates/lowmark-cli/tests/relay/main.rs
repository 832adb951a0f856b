//! `lowmark relay`, in front of real HTTP servers on loopback.

mod answers;
mod chaos;
mod helpers;
mod languages;
mod lifecycle;
mod requests;
