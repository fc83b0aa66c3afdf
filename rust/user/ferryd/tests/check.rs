// SPDX-License-Identifier: GPL-2.0

//! `ferryd --check`, which needs no module.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Command, Output},
};

/// An empty directory for one test.
fn directory(name: &str) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::remove_dir_all(&directory).ok();
    fs::create_dir_all(&directory).unwrap();
    directory
}

fn check(directory: &Path, arguments: &[&str]) -> Output {
    let mut ferryd = Command::new(env!("CARGO_BIN_EXE_ferryd"));
    ferryd.current_dir(directory).env("FERRYD_SOCKET_DIR", ".");
    ferryd.arg("--check").args(arguments).output().unwrap()
}

#[track_caller]
fn assert_refused(output: Output, expected: &str) {
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(errors.contains(expected), "no {expected:?} in {errors:?}");
    assert_eq!((output.status.code(), output.stdout), (Some(1), vec![]));
}

/// Checks a file `f` that holds `text`, in the directory of the test `name`.
fn check_file(name: &str, option: &str, text: impl AsRef<[u8]>) -> Output {
    let directory = directory(name);
    fs::write(directory.join("f"), text).unwrap();
    check(&directory, &[option, "f"])
}

/// Each case is "TEXT OF THE FILE => PART OF THE ERROR".
fn assert_each_refused(option: &str, cases: &[&str]) {
    for case in cases {
        let (text, expected) = case.split_once(" => ").unwrap();
        assert_refused(check_file(option, option, text), expected);
    }
}

#[test]
fn hosts_are_printed_in_canonical_form() {
    let text = "\u{feff}Node1\tFE80:0:0:0:2:C903:0:1 # rack 4\r\n\r\n2001:DB8:0::1 fe80::02";
    let output = check_file("canonical", "--hosts", text);
    assert!(output.status.success());
    let expected = b"node1 fe80::2:c903:0:1\n2001:db8::1 fe80::2\n";
    assert_eq!(output.stdout, expected);
}

#[test]
fn localhost_in_a_hosts_file_is_left_out() {
    let text = "localhost fe80::1\nLocalhost fe80::2\nlocalhost.localdomain fe80::3\n\
                127.0.1.1 fe80::4\n::1 fe80::5\nlocalhost-7 fe80::6";
    let output = check_file("localhost", "--hosts", text);
    assert!(output.status.success());
    assert_eq!(output.stdout, b"localhost-7 fe80::6\n");
    let warnings = String::from_utf8(output.stderr).unwrap();
    assert!(warnings.contains("f:2: ignoring localhost"), "{warnings}");
}

/// What `--module-parameters` prints for a file, and whether it succeeds.
fn parameters(name: &str, text: &str) -> (String, bool) {
    let file = directory(name).join("f");
    fs::write(&file, text).unwrap();
    let mut ferryd = Command::new(env!("CARGO_BIN_EXE_ferryd"));
    ferryd.args(["--module-parameters", "--config"]).arg(file);
    let output = ferryd.output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    (printed.trim_end().into(), output.status.success())
}

#[test]
fn settings_become_parameters_whatever_else_the_file_needs() {
    let text = "[settings]\nPoll-Mode = 'Busy'\necho = 'on'\nport = '0x1d4c'\n\
                poll_us = 'default'\npath_grace_ms = false\nprotocol_version_min = 1\n\
                [[access]]\nusers = ['no-such-user']";
    let expected =
        "poll_mode=2 echo=1 port=7500 poll_us=3000 path_grace_ms=0 protocol_version_min=1";
    assert_eq!(parameters("words", text), (expected.into(), true));
    let command = "[settings]\nport = '1; true'";
    assert_eq!(parameters("words", command), (String::new(), false));
}

#[test]
fn a_pair_is_judged_whatever_its_order() {
    for (lane, silence, is_valid) in [(8000, 8000, true), (3000, 2000, false)] {
        let lane = format!("lane_timeout_ms = {lane}");
        let silence = format!("peer_silence_ms = {silence}");
        for [first, second] in [[&lane, &silence], [&silence, &lane]] {
            let text = format!("[settings]\n{first}\n{second}\nport = 7500");
            let output = check_file("pair-check", "--config", &text);
            if is_valid {
                assert!(output.status.success(), "{output:?}");
            } else {
                assert_refused(output, "lane_timeout_ms cannot be above peer_silence_ms");
                let (printed, is_right) = parameters("pair", &text);
                assert!(!is_right);
                assert!(printed.contains("lane_timeout_ms=2000"), "{printed}");
            }
        }
    }
    let text = "[settings]\nlane_timeout_ms = 4001";
    let output = check_file("pair-check", "--config", text);
    assert_refused(output, "4001 is above 4000");
}

#[test]
fn a_wrong_line_leaves_the_other_parameters() {
    let text = "[settings]\nprot = 1\npoll_us = 0\nport = 7500";
    assert_eq!(parameters("wrong", text), ("port=7500".into(), false));
}

#[test]
fn on_and_off_are_numbers_as_in_format_1() {
    let text = "[settings]\npoll_mode = true\nsa_max_in_flight = 'on'";
    let expected = "poll_mode=1 sa_max_in_flight=1";
    assert_eq!(parameters("switches", text), (expected.into(), true));
}

#[test]
fn version_1_as_the_highest_leaves_the_other_settings() {
    let text = "[settings]\nprotocol_version_max = 1\nport = 7500";
    assert_eq!(parameters("version", text), ("port=7500".into(), false));
}

#[test]
fn wrong_hosts_are_reported_with_line_and_cause() {
    let cases = [
        "a fe80::1\r\n\r\nb\r\n => f:3: 'b' is alone",
        "[pkey = 8000] => f:1: '8000' is not a P_Key",
        "[pkey = 1 => f:1: '[pkey = 1' is not '[pkey = X]'",
        "[rack 1] => f:1: '[rack 1]' is not '[pkey = X]'",
        "a fe80::1 0x1000000 => f:1: unexpected '0x1000000'",
        "a fe80::1 1 0x100 => f:1: unexpected '0x100'",
        "a fe80::1 1 0 0 => f:1: unexpected '0'",
        "a 0x0002c90300000001 => f:1: '0x0002c90300000001' is not a GID: it is a GUID",
        "fe80::1 node1 => f:1: 'node1' is not a GID: the name comes first",
        "a,fe80::1 => f:1: separate the name and the GID",
        "a fe80::1 b => f:1: unexpected 'b'",
        "a :: => f:1: the GID is zero",
        "a ff12::1 => f:1: ff12::1 is a multicast GID",
        "10.0.0.256 fe80::1 => f:1: '10.0.0.256' is not an IP address",
        "a\x1b[2J fe80::1 => f:1: 'a\\u{1b}[2J' is not a name",
        &("x\n".repeat(99) + " => f: too many errors"),
    ];
    assert_each_refused("--hosts", &cases);
}

#[test]
fn wrong_routes_are_reported_with_line_and_cause() {
    let block = |rows: &str| format!("Switch 0x1, base LID 1, \"s\", port 0\n{rows}");
    let cases = [
        "0x0001 : 0 : 4 : 3 => f:1: a path comes before",
        &block("0xc000 : 0 : 4 : 3 => f:2: the LID is '0xc000'"),
        &block("0x0001 : 16 : 4 : 3 => f:2: the SL is '16'"),
        &block("0x0001 : 0 : 4 => f:2: a path is"),
        &block("1:0:4:3\n1:1:4:3 => f:3: the path to LID 0x0001 conflicts with line 2"),
        &block("Switch 0x2, base LID 1 => f:2: LID 1 conflicts"),
    ];
    assert_each_refused("--routes", &cases);
}

#[test]
fn a_wrong_configuration_is_reported_with_line_and_cause() {
    let cases = [
        "\ncolour = 1 => f:2: unknown field `colour`",
        "[[provider]]\ntype = 'ldap' => f:2: there is no provider type 'ldap'",
        "[[provider]]\ntype = 'dns'\npkey = 0x8000 => f:3: a P_Key is from",
        "[[provider]]\ntype = 'dns'\nfile = 'x' => f:3: unknown field `file`",
        "[[provider]]\ntype = 'hosts' => f:1: a hosts provider needs",
        "[[provider]]\ntype = 'hosts'\nfile = 'absent' => absent: No such file",
        "[[provider]]\ntype = 'external'\nsocket = 'ibacm.sock' => own socket",
        "[[access]]\nusers = ['no-such-user'] => f:1: there is no user 'no-such-user'",
        "[settings]\npath-ttl-ms = 100\npath_ttl_ms = 200 => f:3: path_ttl_ms is also set at f:2",
        "[settings]\ncolour = 1 => f:2: there is no setting colour",
        "[settings]\nport = 65536 => f:2: port is from 1 to 65535, not '65536'",
        "[settings]\nport = -1 => f:2: port is from 1 to 65535, not '-1'",
        "[settings]\nport = 0x1_0000_1d2e => f:2: port is from 1 to 65535",
        "[settings]\nport = false => f:2: port is from 1 to 65535, not 'false'",
        "[settings]\nport = 7.5 => f:2: port takes a whole number or a word",
        "[settings]\necho = 2 => f:2: echo is on or off, not '2'",
        "[settings]\npoll_mode = 'fast' => \
         f:2: poll_mode is adaptive, interrupt, busy or from 0 to 2, not 'fast'",
        "[settings]\npoll_mode = busy => f:2: string values must be quoted",
        "[settings]\nprotocol_version_max = 1 => f:2: protocol_version_max is not applied",
    ];
    assert_each_refused("--config", &cases);
}

#[test]
fn what_is_beyond_the_limits_is_refused_unread() {
    let directory = directory("limits");
    for (option, bytes) in [
        ("--hosts", 256 << 20),
        ("--config", 1 << 20),
        ("--routes", 64 << 30),
    ] {
        let sparse = File::create(directory.join("f")).unwrap();
        sparse.set_len(bytes + 1).unwrap();
        let output = check(&directory, &[option, "f"]);
        assert_refused(output, "f: the file is larger than");
        let output = check(&directory, &[option, "/dev/zero"]);
        assert_refused(output, ":1: the line is longer than");
    }
    fs::remove_dir_all(directory).unwrap();
}

#[test]
fn the_example_configuration_is_valid() {
    let directory = directory("example");
    // Not every system has the example's group.
    let example = include_str!("../dist/ferryd.toml").replace("\"adm\"", "\"root\"");
    fs::write(directory.join("ferryd.toml"), example).unwrap();
    for file in [
        "ibacm_hosts.data",
        "storage_hosts.data",
        "opensm-path-records.dump",
    ] {
        File::create(directory.join(file)).unwrap();
    }
    let output = check(&directory, &["--config", "ferryd.toml"]);
    assert!(output.status.success(), "{output:?}");
}

/// `ferryd --check` with a limit on the memory for its data.
fn check_within(mebibytes: u32, directory: &Path, arguments: &str) -> Output {
    let kibibytes = mebibytes << 10;
    let script = format!("ulimit -d {kibibytes} && exec \"$0\" --check {arguments}");
    let mut shell = Command::new("sh");
    shell.args(["-c", &script, env!("CARGO_BIN_EXE_ferryd")]);
    shell.current_dir(directory).output().unwrap()
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn utf16_is_read_in_less_memory_than_the_file_has() {
    let directory = directory("utf16");
    let comments = utf16(&format!("#{}\r\n", "-".repeat(1021))).repeat(5 << 10);
    let file = [utf16("\u{feff}"), comments, utf16("last fe80::1")].concat();
    fs::write(directory.join("f"), file).unwrap();
    let output = check_within(8, &directory, "--hosts f");
    assert_eq!(output.stdout, b"last fe80::1\n", "{output:?}");
    fs::remove_dir_all(directory).unwrap();
}

#[test]
fn utf16_that_is_cut_short_is_not_another_gid() {
    let whole = utf16("\u{feff}a fe80::12");
    let cut = &whole[..whole.len() - 1];
    assert_refused(check_file("cut", "--hosts", cut), "is not a GID");
}

#[test]
fn ibssas_columns_and_sections_are_read() {
    let directory = directory("ibssa");
    let text = "a fe80::1 0xabcdef\n[pkey = 6FFF]\na fe80::2 72 0x80\n[]\nb fe80::3\n\
                [ PKEY=0x8002 ] # storage\n192.0.2.1 0xfe80000000000000 : 0x4 1 0xC0";
    fs::write(directory.join("f"), text).unwrap();
    fs::write(directory.join("g"), "c fe80::5").unwrap();
    let output = check(&directory, &["--hosts", "f", "--hosts", "g"]);
    assert_eq!(
        String::from_utf8(output.stdout).unwrap(),
        "a fe80::1\n[pkey = 0xefff]\na fe80::2\n[]\nb fe80::3\n\
         [pkey = 0x8002]\n192.0.2.1 fe80::4\n[]\nc fe80::5\n"
    );
}

#[test]
fn a_name_collects_gids_and_an_address_keeps_its_last() {
    let text = "a fe80::1\n192.0.2.1 fe80::1\nA fe80::2\na fe80::1\n192.0.2.1 fe80::2";
    let output = check_file("repeats", "--hosts", text);
    assert_eq!(output.stdout, b"a fe80::1\n192.0.2.1 fe80::2\na fe80::2\n");
    let warning = "ferryd: warning: f:5: 192.0.2.1 is now fe80::2, and not fe80::1\n";
    assert_eq!(String::from_utf8(output.stderr).unwrap(), warning);

    let crowd: Vec<_> = (1..1000).map(|guid| format!("a fe80::{guid}")).collect();
    let output = check_file("repeats", "--hosts", crowd.join("\n"));
    let lines = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == b'\n').count();
    assert_eq!((lines(&output.stdout), lines(&output.stderr)), (256, 20));
}

#[test]
fn more_hosts_than_the_memory_holds_are_an_error() {
    let directory = directory("memory");
    let name = "n".repeat(240);
    let line = |index| format!("{name}{index} fe80::1");
    let lines: Vec<_> = (0..30_000).map(line).collect();
    fs::write(directory.join("f"), lines.join("\n")).unwrap();
    let output = check_within(6, &directory, "--hosts f");
    assert_refused(output, "not enough memory for so many hosts");
    fs::remove_dir_all(directory).unwrap();
}

#[test]
fn ibacms_preload_files_need_not_be_there_yet() {
    let directory = directory("not-yet");
    let options = "addr_preload acm_hosts\nroute_preload full_opensm_v1";
    fs::write(directory.join("ibacm_opts.cfg"), options).unwrap();
    fs::write(directory.join("f"), "ibacm-dir = '.'").unwrap();
    let output = check(&directory, &["--config", "f"]);
    assert!(output.status.success(), "{output:?}");
    let warnings = String::from_utf8(output.stderr).unwrap();
    for file in ["ibacm_hosts.data", "ibacm_route.data"] {
        let expected = format!("{file} is not there yet");
        assert!(warnings.contains(&expected), "{warnings}");
    }
}
