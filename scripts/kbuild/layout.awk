# SPDX-License-Identifier: GPL-2.0
# bindgen asserts that Rust's layouts are libclang's. This makes the same
# assertions in C, so that they also hold for the compiler of the kernel.

BEGIN {
	print "#include \"bindings.h\""
	RS = ";"
}

match($0, /pub (struct|union) [A-Za-z0-9_]+/) {
	split(substr($0, RSTART, RLENGTH), word, " ")
	keyword[word[3]] = word[2]
}

match($0, /"(Size of|Offset of field:) [A-Za-z0-9_:]+"/) {
	n = split(substr($0, RSTART + 1, RLENGTH - 2), word, " ")
	split(word[n], name, "::")
	type = name[1]
	field = name[2]
	# Only these are known to have tags rather than typedef names.
	if (type !~ /^(ib|iw|rdma|sa|ferry|genl|fib)_/ || type ~ /__bindgen/ || !(type in keyword))
		next
	if (!match($0, /- [0-9]+usize/))
		next
	bytes = substr($0, RSTART + 2, RLENGTH - 7)
	type = keyword[type] " " type
	# bindgen appends an underscore to Rust's keywords.
	if (field ~ /^(type|ref|mod|priv|in|fn|gen|match|self|use|virtual|str|u8|u16|u32|u64)_$/)
		sub(/_$/, "", field)
	if (field == "")
		print "static_assert(sizeof(" type ") == " bytes ");"
	else
		print "static_assert(offsetof(" type ", " field ") == " bytes ");"
	checks++
}

END {
	if (!checks)
		print "#error \"bindgen's output has no layout assertions that this script knows\""
}
