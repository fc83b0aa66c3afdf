// SPDX-License-Identifier: GPL-2.0

//! The text of `/proc/net/ferry_sockets` and `/proc/net/ferry_socket_stats`.

use crate::{
    namespace::{Counter, Namespace},
    os::constants::*,
    socket::{Kind, Socket, Via},
    wire::{mapped, Reason},
};
use core::net::SocketAddr;
use kernel::{seq_file::SeqFile, seq_print};

/// The names that `ss` uses.
fn state_name(state: u32) -> &'static str {
    match state {
        TCP_ESTABLISHED => "ESTAB",
        TCP_SYN_SENT => "SYN-SENT",
        TCP_SYN_RECV => "SYN-RECV",
        TCP_FIN_WAIT1 => "FIN-WAIT-1",
        TCP_FIN_WAIT2 => "FIN-WAIT-2",
        TCP_TIME_WAIT => "TIME-WAIT",
        TCP_CLOSE_WAIT => "CLOSE-WAIT",
        TCP_LAST_ACK => "LAST-ACK",
        TCP_LISTEN => "LISTEN",
        TCP_CLOSING => "CLOSING",
        _ => "UNCONN",
    }
}

fn reason_name(reason: Reason) -> &'static str {
    match reason {
        Reason::Loopback => "loopback",
        Reason::NoPath => "no-path",
        Reason::NoAnswer => "no-answer",
        Reason::NoFerry => "no-ferry",
        Reason::NotAdmitted => "not-admitted",
        Reason::NoListener => "no-listener",
        Reason::Option => "option",
        Reason::Limit => "limit",
        Reason::Source => "source",
        Reason::Peer => "peer",
        Reason::Error => "error",
    }
}

fn show_socket(socket: &Socket, file: &SeqFile) {
    let mut summary = socket.sock.summary();
    if let Some(connection) = socket.connection() {
        summary.local = connection.local;
        summary.peer = connection.peer;
        summary.state = connection.tcp_state();
        summary.recv_queue = connection.unread();
        summary.send_queue = connection.unconfirmed();
    } else if let Some(listener) = socket.listener() {
        summary.recv_queue += listener.waiting();
    }
    let kind = match socket.kind {
        Kind::Stream => "stream",
        Kind::Packet => "seqpacket",
    };
    let (via, reason) = match socket.via() {
        Via::None => ("-", "-"),
        Via::Ferry => ("ferry", "-"),
        Via::Both => ("both", "-"),
        Via::Tcp(reason) => ("tcp", reason_name(reason)),
    };
    let state = state_name(summary.state);
    seq_print!(
        file,
        "{} {} {} {}",
        kind,
        state,
        summary.recv_queue,
        summary.send_queue
    );
    for mut endpoint in [summary.local, summary.peer] {
        if summary.is_ipv6 {
            endpoint = SocketAddr::from((mapped(endpoint.ip()), endpoint.port()));
        }
        file.call_printf(format_args!(" {endpoint}"));
    }
    seq_print!(
        file,
        " {} {} {} {} ",
        via,
        reason,
        summary.uid,
        summary.inode
    );
    socket.with_peer_name(|name| seq_print!(file, "{}\n", name.unwrap_or(c"-")));
}

/// Shows the header for an `id` of 0, and nothing if the socket has been closed.
pub(crate) fn show(namespace: &Namespace, id: u64, file: &SeqFile) {
    if id == 0 {
        seq_print!(
            file,
            "type state recv_q send_q local peer via reason uid inode name\n"
        );
    } else if let Some(socket) = namespace.socket_from(id).filter(|socket| socket.id == id) {
        show_socket(&socket, file);
    }
}

pub(crate) fn show_counters(namespace: &Namespace, file: &SeqFile) {
    // TCP does not tell us when it has connected.
    let mut id = 0;
    while let Some(socket) = namespace.socket_from(id) {
        socket.notice_tcp_connection();
        id = socket.id + 1;
    }
    for (name, counter) in [
        ("ferry_connects", Counter::FerryConnects),
        ("ferry_accepts", Counter::FerryAccepts),
        ("tcp_connects", Counter::TcpConnects),
        ("tcp_accepts", Counter::TcpAccepts),
    ] {
        seq_print!(file, "{} {}\n", name, namespace.counter(counter));
    }
}
