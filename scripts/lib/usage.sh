# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Command-line options. A script's help is the comment at its top.

# option_value OPTION [VALUE...]: prints the value, and dies if there is none.
option_value() {
	[ $# -ge 2 ] || die "$1 needs a value"
	printf '%s\n' "$2"
}

# option_number OPTION [VALUE...]: prints the value, and dies unless it is a positive number.
option_number() {
	[[ ${2:-} =~ ^[1-9][0-9]*$ ]] || die "$1 needs a positive number"
	echo "$2"
}

# other_option OPTION: prints the help for -h and --help, and dies for any other option.
other_option() {
	[[ $1 = -h || $1 = --help ]] || die "unknown option $1; try --help"
	sed -n '1,2d; /^#/!q; s/^# \?//p' "$0"
	exit 0
}
