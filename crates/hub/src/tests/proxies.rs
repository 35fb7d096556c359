//! Downloads through a proxy on loopback.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use super::*;

/// Speaks SOCKS5 and HTTP's CONNECT. Returns its address, and the hosts that it is asked for, which all are loopback.
fn start_proxy() -> (String, Receiver<String>) {
    let (listener, (asked, hosts)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let (host, port, answer) = handshake(&client);
            asked.send(host).unwrap();
            let mut server = TcpStream::connect(("127.0.0.1", port)).unwrap();
            client.write_all(answer).unwrap();
            let (mut from, mut to) = (client.try_clone().unwrap(), server.try_clone().unwrap());
            thread::spawn(move || io::copy(&mut from, &mut to));
            thread::spawn(move || {
                io::copy(&mut server, &mut client).and_then(|_| client.shutdown(Shutdown::Both))
            });
        }
    });
    (address, hosts)
}

fn handshake(mut client: &TcpStream) -> (String, u16, &'static [u8]) {
    let read = |len: usize| Vec::from_iter(BufReader::with_capacity(1, client).bytes().take(len).flatten());
    if read(1) != [5] {
        let lines =
            BufReader::new(client).lines().map_while(|line| line.ok().filter(|line| !line.is_empty()));
        let lines = Vec::from_iter(lines);
        let (host, port) = lines[0].split(' ').nth(1).unwrap().split_once(':').unwrap();
        return (host.into(), port.parse().unwrap(), b"HTTP/1.1 200 OK\r\n\r\n");
    }
    read(read(1)[0].into());
    let mut writer = client.try_clone().unwrap();
    writer.write_all(&[5, 0]).unwrap();
    let host = match read(4)[3] {
        3 => String::from_utf8(read(read(1)[0].into())).unwrap(),
        _ => Vec::from_iter(read(4).iter().map(u8::to_string)).join("."),
    };
    let mut port = [0; 2];
    client.read_exact(&mut port).unwrap();
    (host, u16::from_be_bytes(port), &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])
}

#[test]
fn every_request_goes_through_the_proxy_which_looks_up_the_host() {
    for (variable, scheme) in [
        ("ALL_PROXY", "socks5://"),
        ("all_proxy", "socks5h://"),
        ("http_proxy", ""),
        ("HTTPS_PROXY", "http://"),
    ] {
        let (mut setup, (address, hosts)) = (Setup::with_model(), start_proxy());
        setup.config.endpoint = setup.config.endpoint.replace("127.0.0.1", "localhost");
        setup.set_variables(&[(variable, &format!("{scheme}{address}"))]);
        assert_eq!(fs::read(setup.resolve(REPO).unwrap().join(WEIGHTS)).unwrap(), weights(0));
        let hosts = Vec::from_iter(hosts.try_iter());
        assert_eq!(
            (hosts[0].as_str(), hosts.len()),
            ("localhost", setup.mock.take_requests().len()),
            "{variable}"
        );
    }
}

#[test]
fn a_proxy_that_cannot_be_used_is_never_a_direct_connection() {
    // It takes connections and never answers.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap();
    for value in [
        format!("socks5://me:secret@{address}"),
        format!("ftp://me:secret@{address}"),
        format!("http://localhost:secret#1@{address}"),
        format!("http://me:secret word@{address}"),
        format!("http://{address}0000"),
        "http://".into(),
    ] {
        let mut setup = Setup::with_model();
        setup.set_variables(&[("ALL_PROXY", &value)]);
        (setup.config.timeout, setup.config.attempts) = (Duration::from_millis(50), 1);
        let message = setup.resolve(REPO).unwrap_err().to_string();
        assert!(message.contains("the proxy in ALL_PROXY") && !message.contains("secret"), "{message}");
        assert_eq!(message.contains("correct or unset"), !value.starts_with("socks5"), "{value}");
        assert!(setup.mock.take_requests().is_empty(), "{value}");
    }
}

#[test]
fn the_variables_rank_as_in_curl_and_no_proxy_exempts_hosts() {
    let setup = Setup::new();
    let chosen = |variables: &[(&str, &str)], host| {
        setup.config_from(variables).proxies.for_host(true, host, 443).map(|setting| setting.variable)
    };
    let ranked = ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY", "http_proxy", "HTTP_PROXY"];
    for first in 0..ranked.len() {
        let variables = Vec::from_iter(ranked[first..].iter().map(|name| (*name, "proxy")));
        assert_eq!(chosen(&variables, "hub.test"), Some(ranked[first]));
    }
    for (exceptions, exempt, proxied) in [
        ("a.test, Hub.test", "cdn.hub.test", "github.test"),
        (".hub.test", "hub.test", "hub.test.example"),
        ("*.hub.test", "a.hub.test", "ahub.test"),
        ("a.test:443,b.test:80", "a.test", "b.test"),
        ("10.0.0.0/9", "10.127.0.1", "10.128.0.1"),
        ("192.168.*", "192.168.0.1", "192.169.0.1"),
        ("::1,127.0.0.1", "[::1]", "127.0.0.2"),
    ] {
        let variables = [("ALL_PROXY", "proxy"), ("NO_PROXY", exceptions)];
        assert_eq!(
            [exempt, proxied].map(|host| chosen(&variables, host)),
            [None, Some("ALL_PROXY")],
            "{exceptions}"
        );
    }
    assert_eq!(chosen(&[("ALL_PROXY", "proxy"), ("no_proxy", "*")], "hub.test"), None);
}
