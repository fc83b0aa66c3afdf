# SPDX-License-Identifier: GPL-2.0
# Turns the output of ibnetdiscover into commands for softib's control "topology". Routers become
# passive hosts. LIDs and speeds are left to the subnet manager and to softib.

function guid_of(id) { return substr(id, index(id, "-") + 1) }

{ sub(/\r$/, "") }

# Switch 36 "S-0002c90300000010"  # "leaf1" base port 0 lid 3 lmc 0
$1 == "Switch" || $1 == "Ca" || $1 == "Rt" {
	split($0, quoted, "\"")
	kind = $1; ports = $2; guid = guid_of(quoted[2]); description = quoted[4]
	if (kind == "Switch") print "switch", guid, ports "\ndescribe", guid, 0, description
}

# [1](2c90300000021)  "S-0002c90300000010"[7]  # ...
/^\[/ {
	split($0, quoted, "\"")
	port = substr($1, 2) + 0
	if (kind != "Switch") {
		split($1, port_guid, /[()]/)
		print "host", guid, port, ports, port_guid[2] "\ndescribe", guid, port, description
	}
	cables[count++] = "cable " guid " " port " " guid_of(quoted[2]) " " (substr(quoted[3], 2) + 0)
}

END { for (i = 0; i < count; i++) print cables[i] }
