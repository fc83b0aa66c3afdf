// SPDX-License-Identifier: GPL-2.0

struct device *ferry_helper_ib_device_dev(struct ib_device *device)
{
	return &device->dev;
}

bool ferry_helper_ib_device_try_get(struct ib_device *device)
{
	return ib_device_try_get(device);
}

bool ferry_helper_rdma_is_port_valid(const struct ib_device *device, u32 port)
{
	return rdma_is_port_valid(device, port);
}

u32 ferry_helper_rdma_core_cap_flags(const struct ib_device *device, u32 port)
{
	return device->port_data[port].immutable.core_cap_flags;
}
