//! An HTTP server on loopback, for the services that a client asks.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::thread;

use openssl::ssl::{SslAcceptor, SslFiletype, SslMethod};

pub(crate) struct Request {
    /// The method, the path and the version.
    pub(crate) line: String,
    /// By their names in lower case.
    pub(crate) headers: BTreeMap<String, String>,
    pub(crate) body: String,
}

/// Serves until the process ends, and returns its URL. With a key and certificate it speaks HTTPS.
pub(crate) fn serve(
    pem: Option<&str>,
    answer: impl Fn(Request) -> (u16, String) + Send + 'static,
) -> String {
    let tls = pem.map(|pem| {
        let mut tls = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls()).unwrap();
        tls.set_private_key_file(pem, SslFiletype::PEM).unwrap();
        tls.set_certificate_chain_file(pem).unwrap();
        tls.build()
    });
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let scheme = if tls.is_some() { "https" } else { "http" };
    let url = format!("{scheme}://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            // A client may refuse the certificate, or end before the answer.
            let _ = match &tls {
                Some(tls) => tls.accept(socket).map_or(Ok(()), |it| exchange(it, &answer)),
                None => exchange(socket, &answer),
            };
        }
    });
    url
}

fn exchange(
    stream: impl Read + Write,
    answer: impl Fn(Request) -> (u16, String),
) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    let mut lines = stream.by_ref().lines().map_while(Result::ok).take_while(|it| !it.is_empty());
    let line = lines.next().ok_or(io::ErrorKind::UnexpectedEof)?;
    let header =
        |line: String| line.split_once(": ").map(|(n, v)| (n.to_lowercase(), v.to_owned()));
    let headers: BTreeMap<_, _> = lines.filter_map(header).collect();
    let length = headers.get("content-length").map_or(0, |length| length.parse().unwrap());
    let body = io::read_to_string(stream.by_ref().take(length))?;
    let (status, body) = answer(Request { line, headers, body });
    let head =
        format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}", body.len());
    stream.get_mut().write_all(format!("{head}\r\n\r\n{body}").as_bytes())
}
