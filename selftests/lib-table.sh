# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Reading ferry's lists without jq, which takes a guest long to start.

# rows COMMAND...: prints each row of the command's table as "heading cell heading cell ...", with
# the headings in lower case and without the empty cells.
rows() {
	local table headings=() cells i line

	table=$("$@") || return
	while read -ra cells; do
		if ((${#headings[@]} == 0)); then
			headings=("${cells[@],,}")
			continue
		fi
		line=''
		for i in "${!cells[@]}"; do
			[ "${cells[i]}" = - ] || line+=" ${headings[i]} ${cells[i]}"
		done
		echo "${line# }"
	done <<<"$table"
}
