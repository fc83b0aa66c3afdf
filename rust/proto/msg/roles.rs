// SPDX-License-Identifier: GPL-2.0

//! The admin's rules for ports, as in `standby:interface=eth1,never:device=mlx5_2/1`.
//!
//! The module and the tool both read them with this. The first rule that matches counts.

use crate::proto::gid::Gid;
use core::{fmt, net::IpAddr};

/// Most bytes of all rules.
pub const TEXT_MAX: usize = 1023;

/// What lanes may do with an address of a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PortRole {
    /// They carry traffic.
    #[default]
    Use,
    /// They carry traffic only while no other lane works.
    Standby,
    /// There are none.
    Never,
}

/// A name, or with a `*` at its end all names that start so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NamePattern<'a>(&'a str);

impl NamePattern<'_> {
    /// Whether it stands for `name`.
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
    /// Every one.
    All,
    /// Those of an RDMA device, or only the one with this number.
    Device(NamePattern<'a>, Option<u32>),
    /// Those that have a network interface.
    Interface(NamePattern<'a>),
    /// Those that have a GID or IP address from the first to the second.
    Subnet(Gid, Gid),
}

/// A rule that cannot be read. It prints as a sentence that says why.
#[derive(Debug, PartialEq, Eq)]
pub struct BadRule<'a> {
    rule: &'a str,
    cause: &'static str,
}

impl fmt::Display for BadRule<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            out,
            "'{}' is no rule for ports: {}",
            self.rule.escape_debug(),
            self.cause
        )
    }
}

fn pattern(text: &str) -> Result<NamePattern<'_>, &'static str> {
    let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"*/:\"'\\".contains(&byte);
    let is_name = !text.is_empty() && text.strip_suffix('*').unwrap_or(text).bytes().all(is_plain);
    is_name
        .then_some(NamePattern(text))
        .ok_or("give one name, which may end in *, and a comma before the next rule")
}

fn subnet(text: &str) -> Option<Selector<'_>> {
    let (address, bits) = text
        .split_once('/')
        .map_or((text, None), |(address, bits)| (address, Some(bits)));
    let address: IpAddr = address.parse().ok()?;
    let width = if address.is_ipv4() { 32 } else { 128 };
    let bits = bits
        .map_or(Some(width), |it| it.parse::<u8>().ok())
        .filter(|&it| it <= width)?;
    let (first, last) = Gid::from(address).range(128 - width + bits);
    Some(Selector::Subnet(first, last))
}

fn parse(rule: &str) -> Result<(PortRole, Selector<'_>), &'static str> {
    let is = |text: &str, word| text.trim_ascii().eq_ignore_ascii_case(word);
    let (role, selector) = rule.split_once(':').unwrap_or((rule, ""));
    let roles = [
        ("use", PortRole::Use),
        ("standby", PortRole::Standby),
        ("never", PortRole::Never),
    ];
    let (_, role) = roles
        .into_iter()
        .find(|(word, _)| is(role, word))
        .ok_or("it has to start with use:, standby: or never:")?;
    let selector = match selector
        .split_once('=')
        .map(|(kind, value)| (kind, value.trim_ascii()))
    {
        None if is(selector, "all") => Selector::All,
        Some((kind, value)) if is(kind, "device") => match value.split_once('/') {
            Some((name, port)) => {
                let port = port
                    .parse()
                    .ok()
                    .filter(|&it| it != 0)
                    .ok_or("a port's number is from 1 on")?;
                Selector::Device(pattern(name)?, Some(port))
            }
            None => Selector::Device(pattern(value)?, None),
        },
        Some((kind, value)) if is(kind, "interface") => Selector::Interface(pattern(value)?),
        Some((kind, value)) if is(kind, "subnet") => {
            subnet(value).ok_or("a subnet is ADDRESS or ADDRESS/BITS")?
        }
        _ => return Err("it has to end with device=NAME, interface=NAME, subnet=PREFIX or all"),
    };
    Ok((role, selector))
}

/// Each rule in turn.
pub fn rules(text: &str) -> impl Iterator<Item = Result<(PortRole, Selector<'_>), BadRule<'_>>> {
    let rules = text
        .split(',')
        .map(str::trim_ascii)
        .filter(|it| !it.is_empty());
    rules.map(|rule| parse(rule).map_err(|cause| BadRule { rule, cause }))
}

/// Fails with the first rule that is malformed. What passes is ASCII.
pub fn check(text: &str) -> Result<(), BadRule<'_>> {
    if text.len() > TEXT_MAX {
        let rule = text
            .rsplit(',')
            .next()
            .and_then(|last| last.get(..last.len().min(64)))
            .unwrap_or_default();
        return Err(BadRule {
            rule,
            cause: "all rules together have at most 1023 bytes",
        });
    }
    rules(text).try_for_each(|rule| rule.map(drop))
}

/// The role that the first rule which `selects` gives.
pub fn role_by(text: &str, selects: impl Fn(&Selector<'_>) -> bool) -> PortRole {
    rules(text)
        .flatten()
        .find(|(_, selector)| selects(selector))
        .map_or(PortRole::Use, |(role, _)| role)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn role_of(
        text: &str,
        (device, port): (&str, u32),
        interface: &str,
        address: &str,
    ) -> PortRole {
        let address = Gid::from(address.parse::<IpAddr>().unwrap());
        assert_eq!(check(text), Ok(()));
        role_by(text, |selector| match *selector {
            Selector::All => true,
            Selector::Device(name, number) => {
                name.matches(device.as_bytes()) && number.is_none_or(|it| it == port)
            }
            Selector::Interface(name) => name.matches(interface.as_bytes()),
            Selector::Subnet(first, last) => (first..=last).contains(&address),
        })
    }

    #[test]
    fn the_first_rule_that_matches_counts() {
        let text = " Standby : interface = eth1* ,use:subnet=10.0.0.0/8,use:device=mlx5_0/2,use:subnet=fd00::/16,never:all,\r\n";
        assert_eq!(
            role_of(text, ("mlx5_0", 1), "eth1.100", "10.0.0.1"),
            PortRole::Standby
        );
        assert_eq!(
            role_of(text, ("mlx5_0", 1), "eth0", "10.255.0.1"),
            PortRole::Use
        );
        assert_eq!(
            role_of(text, ("mlx5_0", 2), "eth0", "11.0.0.1"),
            PortRole::Use
        );
        assert_eq!(
            role_of(text, ("mlx5_0", 1), "eth0", "fd00:1::1"),
            PortRole::Use
        );
        assert_eq!(
            role_of(text, ("mlx5_0", 1), "eth0", "11.0.0.1"),
            PortRole::Never
        );
        assert_eq!(
            role_of("never:device=mlx5_1", ("mlx5_10", 1), "eth0", "::1"),
            PortRole::Use
        );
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
        let said = check("use:all, maybe:all").unwrap_err().to_string();
        assert!(said.starts_with("'maybe:all' is no rule"), "{said}");
    }
}
