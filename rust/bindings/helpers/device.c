// SPDX-License-Identifier: GPL-2.0

struct device *ferry_helper_ib_device_dev(struct ib_device *device)
{
	return &device->dev;
}

/* The lock that a rename holds is private to the RDMA core. A race can only garble the copy. */
void ferry_helper_ib_device_copy_name(const struct ib_device *device,
				      char name[IB_DEVICE_NAME_MAX])
{
	strscpy_pad(name, device->name, IB_DEVICE_NAME_MAX);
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

struct net *ferry_helper_rdma_dev_net(struct ib_device *device)
{
	return rdma_dev_net(device);
}

int ferry_helper_ib_port_gid_count(const struct ib_device *device, u32 port)
{
	return device->port_data[port].immutable.gid_tbl_len;
}

static void describe_interface(struct net_device *dev, struct ferry_interface *interface)
{
	interface->ifindex = ferry_helper_netdev_identify(dev, &interface->net);
	interface->mtu = iboe_get_mtu(READ_ONCE(dev->mtu));
}

/* This and the next function leave @interface unchanged if there is no interface. */
void ferry_helper_ib_gid_interface(const struct ib_gid_attr *attr,
				   struct ferry_interface *interface)
{
	struct net_device *dev;

	guard(rcu)();
	dev = rdma_read_gid_attr_ndev_rcu(attr);
	if (!IS_ERR(dev))
		describe_interface(dev, interface);
}

void ferry_helper_ib_port_interface(struct ib_device *device, u32 port,
				    struct ferry_interface *interface)
{
	struct net_device *dev = ib_device_get_netdev(device, port);

	if (dev)
		describe_interface(dev, interface);
	dev_put(dev);
}

/* The SA is addressed by LID, and by its well-known GUID where a GRH is needed. */
struct ib_ah *ferry_helper_ib_create_sa_ah(struct ib_mad_agent *agent, u16 lid,
					   u8 sl, u64 prefix)
{
	struct rdma_ah_attr attr = { .type = RDMA_AH_ATTR_TYPE_IB };

	rdma_ah_set_dlid(&attr, lid);
	rdma_ah_set_sl(&attr, sl);
	rdma_ah_set_port_num(&attr, agent->port_num);
	if (rdma_is_grh_required(agent->device, agent->port_num)) {
		rdma_ah_set_ah_flags(&attr, IB_AH_GRH);
		rdma_ah_set_subnet_prefix(&attr, cpu_to_be64(prefix));
		rdma_ah_set_interface_id(&attr, cpu_to_be64(IB_SA_WELL_KNOWN_GUID));
	}
	return rdma_create_ah(agent->qp->pd, &attr, RDMA_CREATE_AH_SLEEPABLE);
}

void ferry_helper_rdma_destroy_ah(struct ib_ah *ah)
{
	rdma_destroy_ah(ah, 0);
}

/* These two copy the inlines in drivers/infiniband/core/sa.h, which modules cannot include. */
void ferry_helper_ib_sa_client_get(struct ib_sa_client *client)
{
	atomic_inc(&client->users);
}

void ferry_helper_ib_sa_client_put(struct ib_sa_client *client)
{
	if (atomic_dec_and_test(&client->users))
		complete(&client->comp);
}

int ferry_helper_ibdev_to_node(struct ib_device *device)
{
	return ibdev_to_node(device);
}
