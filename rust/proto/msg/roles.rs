// SPDX-License-Identifier: GPL-2.0

//! The admin's rules for ports, as in `standby:interface=eth1,never:device=mlx5_2/1`.
//!
//! The module and the `ferry` tool both parse the rules with this code. The first rule that matches
//! an address gives its role.

use crate::proto::gid::Gid;
use core::{fmt, net::IpAddr};

/// The most bytes of all rules together.
pub const TEXT_MAX: usize = 1023;

/// What lanes may do with an address of a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PortRole {
    /// Its lanes carry traffic.
    #[default]
    Use,
    /// Its lanes carry traffic only while no other lane works.
    Standby,
    /// The address has no lanes.
    Never,
}

/// A name, or a prefix of names followed by `*`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NamePattern<'a>(&'a str);

impl NamePattern<'_> {
    /// Whether `name` matches the pattern.
    pub fn matches(&self, name: &[u8]) -> bool {
        match self.0.strip_suffix('*') {
            Some(start) => name.starts_with(start.as_bytes()),
            None => name == self.0.as_bytes(),
        }
    }
}

/// The ports that a rule is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Selector<'a> {
    /// All ports.
    All,
    /// The ports of an RDMA device, or only its port with this number.
    Device(NamePattern<'a>, Option<u32>),
    /// The ports that have this network interface.
    Interface(NamePattern<'a>),
    /// The ports that have a GID or IP address in this inclusive range.
    Subnet(Gid, Gid),
}

/// A malformed rule. It prints as a sentence that says what is wrong.
#[derive(Debug, PartialEq, Eq)]
pub struct BadRule<'a> {
    rule: &'a str,
    cause: &'static str,
}

impl fmt::Display for BadRule<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rule = self.rule.escape_debug();
        write!(out, "'{rule}' is no rule for ports: {}", self.cause)
    }
}

fn parse_pattern(text: &str) -> Result<NamePattern<'_>, &'static str> {
    let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"*/:\"'\\".contains(&byte);
    if text.is_empty() || !text.strip_suffix('*').unwrap_or(text).bytes().all(is_plain) {
        return Err("give one name, which may end in *, and a comma before the next rule");
    }
    Ok(NamePattern(text))
}

/// Parses `NAME` or `NAME/PORT`.
fn parse_device(text: &str) -> Result<Selector<'_>, &'static str> {
    let Some((name, port)) = text.split_once('/') else {
        return Ok(Selector::Device(parse_pattern(text)?, None));
    };
    match port.parse() {
        Ok(port @ 1..) => Ok(Selector::Device(parse_pattern(name)?, Some(port))),
        _ => Err("a port's number is from 1 on"),
    }
}

/// Parses `ADDRESS` or `ADDRESS/BITS`.
fn parse_subnet(text: &str) -> Option<Selector<'_>> {
    let (address, bits) = match text.split_once('/') {
        Some((address, bits)) => (address, Some(bits.parse::<u8>().ok()?)),
        None => (text, None),
    };
    let address: IpAddr = address.parse().ok()?;
    let width: u8 = if address.is_ipv4() { 32 } else { 128 };
    let host_bits = width.checked_sub(bits.unwrap_or(width))?;
    let (first, last) = Gid::from(address).range(128 - host_bits);
    Some(Selector::Subnet(first, last))
}

fn parse_rule(rule: &str) -> Result<(PortRole, Selector<'_>), &'static str> {
    let is = |text: &str, word| text.trim_ascii().eq_ignore_ascii_case(word);
    let (role, selector) = rule.split_once(':').unwrap_or((rule, ""));
    let role = match role {
        word if is(word, "use") => PortRole::Use,
        word if is(word, "standby") => PortRole::Standby,
        word if is(word, "never") => PortRole::Never,
        _ => return Err("it has to start with use:, standby: or never:"),
    };
    let selector = match selector.split_once('=') {
        None if is(selector, "all") => Selector::All,
        Some((kind, value)) if is(kind, "device") => parse_device(value.trim_ascii())?,
        Some((kind, value)) if is(kind, "interface") => {
            Selector::Interface(parse_pattern(value.trim_ascii())?)
        }
        Some((kind, value)) if is(kind, "subnet") => {
            parse_subnet(value.trim_ascii()).ok_or("a subnet is ADDRESS or ADDRESS/BITS")?
        }
        _ => return Err("it has to end with device=NAME, interface=NAME, subnet=PREFIX or all"),
    };
    Ok((role, selector))
}

/// Parses each of the comma-separated rules in turn.
pub fn rules(text: &str) -> impl Iterator<Item = Result<(PortRole, Selector<'_>), BadRule<'_>>> {
    text.split(',')
        .map(str::trim_ascii)
        .filter(|rule| !rule.is_empty())
        .map(|rule| parse_rule(rule).map_err(|cause| BadRule { rule, cause }))
}

/// Fails with the first rule that is malformed. Text that passes is ASCII.
pub fn check(text: &str) -> Result<(), BadRule<'_>> {
    if text.len() > TEXT_MAX {
        // The message quotes the start of the last rule.
        let last = text.rsplit(',').next().unwrap_or_default();
        return Err(BadRule {
            rule: last.get(..last.len().min(64)).unwrap_or_default(),
            cause: "all rules together have at most 1023 bytes",
        });
    }
    rules(text).try_for_each(|rule| rule.map(drop))
}

/// The role in the first rule whose selector `selects` accepts, or else [`PortRole::Use`].
pub fn role_by(text: &str, selects: impl Fn(&Selector<'_>) -> bool) -> PortRole {
    rules(text)
        .flatten()
        .find(|(_, selector)| selects(selector))
        .map_or(PortRole::Use, |(role, _)| role)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn role_of(text: &str, device: &str, port: u32, interface: &str, address: &str) -> PortRole {
        let address = Gid::from(address.parse::<IpAddr>().unwrap());
        assert_eq!(check(text), Ok(()));
        role_by(text, |selector| match *selector {
            Selector::All => true,
            Selector::Device(name, number) => {
                name.matches(device.as_bytes()) && number.is_none_or(|number| number == port)
            }
            Selector::Interface(name) => name.matches(interface.as_bytes()),
            Selector::Subnet(first, last) => (first..=last).contains(&address),
        })
    }

    #[test]
    fn the_first_rule_that_matches_counts() {
        let text = " Standby : interface = eth1* ,use:subnet=10.0.0.0/8,use:device=mlx5_0/2,\
                    use:subnet=fd00::/16,never:all,\r\n";
        for (port, interface, address, role) in [
            (1, "eth1.100", "10.0.0.1", PortRole::Standby),
            (1, "eth0", "10.255.0.1", PortRole::Use),
            (2, "eth0", "11.0.0.1", PortRole::Use),
            (1, "eth0", "fd00:1::1", PortRole::Use),
            (1, "eth0", "11.0.0.1", PortRole::Never),
        ] {
            assert_eq!(role_of(text, "mlx5_0", port, interface, address), role);
        }
        let role = role_of("never:device=mlx5_1", "mlx5_10", 1, "eth0", "::1");
        assert_eq!(role, PortRole::Use);
    }

    #[test]
    fn a_malformed_rule_is_named() {
        let long = "use:all,".repeat(128);
        let bad = [
            "maybe:all",
            "never",
            "never:eth0",
            "use:device=",
            "use:device=a/0",
            "use:interface=a b",
            "use:interface=*a",
            "use:subnet=10.0.0.0/33",
            "use:subnet=x",
            "use:interface=\u{e9}",
            &long,
        ];
        for rule in bad {
            assert!(check(&format!("use:all,{rule}")).is_err(), "{rule}");
        }
        let message = check("use:all, maybe:all").unwrap_err().to_string();
        assert!(message.starts_with("'maybe:all' is no rule"), "{message}");
    }
}
