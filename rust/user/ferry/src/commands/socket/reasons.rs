// SPDX-License-Identifier: GPL-2.0

//! Why a stream uses TCP, and what a user can do about that.

/// Explains a name of `enum ferry_socket_reason`, as /proc spells it.
pub fn explain(reason: &str) -> Option<&'static str> {
    Some(match reason {
        "loopback" => "loopback always uses TCP; connect to an address of an RDMA interface",
        "no-path" => "no RDMA port has a route to the peer; use the peer's address on the fabric",
        "no-answer" => "the peer did not answer Ferry in time; run `ferry doctor ADDRESS`",
        "no-ferry" => "the peer has no Ferry sockets; run `modprobe rdma_ferry_sock` there",
        "not-admitted" => "one machine does not admit the other; see `ferry admit` on both",
        "no-listener" => "the server's socket is not Ferry's; start the server with `ferry run`",
        "option" => "the program set an option that only TCP honours; see ferry-socket(7)",
        "limit" => "one end is short of memory, or at a limit such as user_max_sockets",
        "source" => "the peer cannot confirm the source address; bind to one on the fabric",
        "peer" => "the client chose TCP; start it with `ferry run`, or see `ferry socket` there",
        "error" => "Ferry failed to connect; run `ferry doctor ADDRESS`",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reason_of_the_header_is_explained() {
        let header = include_str!("../../../../../../include/uapi/rdma/ferry_socket.h");
        let names = (header.lines())
            .filter_map(|line| line.strip_prefix("\tFERRY_REASON_")?.strip_suffix(','))
            .map(|name| name.to_lowercase().replace('_', "-"));
        let unexplained: Vec<_> = names.filter(|name| explain(name).is_none()).collect();
        assert_eq!(unexplained, ["none"]);
    }
}
