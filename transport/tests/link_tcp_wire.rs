//! The `tcp` lane's wire format, against a peer played by the test. Version 1 is kept for good, so
//! the bytes here must never change.

mod support;

use std::io::{ErrorKind::WouldBlock, Read as _, Write as _};
use std::net::TcpStream;
use std::time::Duration;

use kvferry_transport::{Completion, ErrorKind, Options, PoolId, Run};
use support::*;

#[rustfmt::skip]
const GOLDEN_REQUEST: [u8; 68] = [
    b'k', b'v', 1, 0,  56, 0, 0, 0,  11, 0, 0, 0,
    0x88, 0x77, 0x66, 0x55, 0x44, 0x33, 0x22, 0x11,
    // offset                region       stride        length       count
    2, 1, 0, 0, 0, 0, 0, 0,  1, 0, 0, 0,  16, 0, 0, 0,  2, 0, 0, 0,  3, 0, 0, 0,
    7, 0, 0, 0, 0, 0, 0, 0,  0, 0, 0, 0,  0, 0, 0, 0,   5, 0, 0, 0,  1, 0, 0, 0,
];

/// The last two touch at the source, and so are one span on the wire.
fn golden_runs() -> Vec<Run> {
    vec![
        Run { source: place(1, 0x102, 16), destination: place(0, 0, 2), len: 2, count: 3 },
        Run { source: place(0, 7, 2), destination: place(0, 6, 2), len: 2, count: 2 },
        Run { source: place(0, 11, 0), destination: place(0, 10, 0), len: 1, count: 1 },
    ]
}

fn request_for(pool: PoolId) -> Vec<u8> {
    let mut request = GOLDEN_REQUEST.to_vec();
    request[12..20].copy_from_slice(&pool.0.to_le_bytes());
    request
}

/// A reply, with the zeros that end its trailer.
fn padded(reply: &[u8]) -> Vec<u8> {
    [reply, &[0; 56]].concat()
}

/// A pair of which one end is attached, and the socket of its peer.
fn facing(options: &Options, reader: bool) -> (Pair, TcpStream) {
    let mut pair = Pair::unconnected(options);
    let ((reading, serving), (ours, theirs)) = (pair.set_up_lane(), sockets());
    let (end, lane) =
        if reader { (&mut pair.reader, reading) } else { (&mut pair.server, serving) };
    end.port().attach(LANE, lane, theirs).unwrap();
    ours.set_nonblocking(true).unwrap();
    ours.set_nodelay(true).unwrap();
    (pair, ours)
}

fn receive(end: &mut End, socket: &mut TcpStream, len: usize) -> Vec<u8> {
    let (mut bytes, mut filled) = (vec![0; len], 0);
    end.poll_until(|_| {
        match socket.read(&mut bytes[filled..]) {
            Ok(count) => filled += count,
            Err(cause) => assert_eq!(cause.kind(), WouldBlock),
        }
        filled == len
    });
    bytes
}

fn send_byte_by_byte(end: &mut End, socket: &mut TcpStream, bytes: &[u8]) {
    for byte in bytes {
        socket.write_all(&[*byte]).unwrap();
        end.poll(Duration::ZERO);
    }
}

#[test]
fn a_lane_on_loopback_is_not_paced() {
    on_each_tcp_driver(|options| {
        let mut pair = Pair::unconnected(options);
        let ((_reading, serving), (_ours, theirs)) = (pair.set_up_lane(), sockets());
        pair.server.port().attach(LANE, serving, theirs.try_clone().unwrap()).unwrap();
        assert_eq!(rustix::net::sockopt::tcp_congestion(&theirs).unwrap(), "reno");
    });
}

#[test]
fn a_reader_speaks_version_1() {
    on_each_tcp_driver(|options| {
        let (mut pair, mut server) = facing(options, true);
        pair.source = PoolId(0x1122_3344_5566_7788);
        let mut exchange = |reply: &[u8]| {
            let read = pair.submit(LANE, golden_runs());
            assert_eq!(receive(&mut pair.reader, &mut server, 68), GOLDEN_REQUEST);
            send_byte_by_byte(&mut pair.reader, &mut server, &padded(reply));
            pair.wait(&read)
        };
        for (number, (status, words)) in
            (0..).zip([(1, "upgrade"), (2, "pool"), (3, "regions"), (4, "GPU"), (99, "status 99")])
        {
            let completion =
                exchange(&[&[0; 11][..], b"kv", &[status, 0, number, 0, 0, 0]].concat());
            assert!(
                matches!(&completion, Completion::Failed(why) if why.to_string().contains(words))
            );
        }
        assert_eq!(exchange(b"hello worldkv\0\0\x05\0\0\0"), Completion::Done);
        assert_eq!(pair.reader.read(0, 0, 12), [&b"hello world"[..], &[BLANK]].concat());
    });
}

#[test]
fn a_server_speaks_version_1() {
    on_each_tcp_driver(|options| {
        let (mut pair, mut reader) = facing(options, false);
        for (region, offset, bytes) in
            [(1, 0x102, "he"), (1, 0x112, "ll"), (1, 0x122, "o "), (0, 7, "world")]
        {
            pair.server.pool().write(region, offset, bytes.as_bytes()).unwrap();
        }
        let mut wrong_total = request_for(pair.source);
        wrong_total[8] = 1;
        let exchanges: [(&[u8], &[u8]); 5] = [
            (&request_for(pair.source), b"hello worldkv\0\0\0\0\0\0"),
            (b"kv\x63\0\x03\0\0\0\x02\0\0\0new", b"\0\0kv\x01\0\x01\0\0\0"),
            (&GOLDEN_REQUEST, b"\0\0\0\0\0\0\0\0\0\0\0kv\x02\0\x02\0\0\0"),
            (&wrong_total, b"\0kv\x03\0\x03\0\0\0"),
            (b"kv\x63\0\0\0\0\0\0\0\0\0", b"kv\x01\0\x04\0\0\0"),
        ];
        for (request, reply) in exchanges {
            send_byte_by_byte(&mut pair.server, &mut reader, request);
            let reply = padded(reply);
            assert_eq!(receive(&mut pair.server, &mut reader, reply.len()), reply);
        }
    });
}

#[test]
fn a_server_closes_the_lane_on_garbage() {
    on_each_tcp_driver(|options| {
        let garbage: [&[u8]; 4] = [
            b"GET / HTTP/1.1\r\n",
            b"kv\x01\0\xff\xff\xff\xff\0\0\0\0",
            b"kv\x01\0\x20\0\0\0\x01\0\x10\0",
            b"kv\x01\0\x09\0\0\0\x01\0\0\0pool id.!",
        ];
        for bytes in garbage {
            let (mut pair, mut reader) = facing(options, false);
            reader.write_all(bytes).unwrap();
            pair.server.poll_until(|server| server.closed.contains_key(&LANE));
            assert_eq!(pair.server.closed[&LANE].kind(), ErrorKind::Protocol);
        }
    });
}

#[test]
fn a_reader_closes_the_lane_on_a_reply_out_of_step() {
    on_each_tcp_driver(|options| {
        for reply in [&[0; 19], b"hello worldkv\0\0\x01\0\0\0"] {
            let (mut pair, mut server) = facing(options, true);
            let read = pair.submit(LANE, golden_runs());
            server.write_all(&padded(reply)).unwrap();
            assert_eq!(pair.wait(&read), Completion::Interrupted);
            assert_eq!(pair.reader.closed[&LANE].kind(), ErrorKind::Protocol);
        }
    });
}

#[test]
fn a_server_holds_back_a_reader_that_only_asks_and_then_answers_it_in_full() {
    on_each_tcp_driver(|options| {
        let (mut pair, mut reader) = facing(options, false);
        let requests = request_for(pair.source).repeat(1000);
        let (mut written, mut refusals) = (0, 0);
        pair.server.poll_until(|_| {
            match reader.write(&requests[written % requests.len()..]) {
                Ok(count) => (written, refusals) = (written + count, 0),
                Err(_) => refusals += 1,
            }
            assert!(written < 8 * MIB as usize, "the server queues without bound");
            refusals == 500
        });
        let count = written / GOLDEN_REQUEST.len();
        let replies = receive(&mut pair.server, &mut reader, count * 75);
        for (number, reply) in (0u32..).zip(replies.chunks(75)) {
            assert_eq!(reply[11..], padded(&[*b"kv\0\0", number.to_le_bytes()].concat()));
        }
    });
}
