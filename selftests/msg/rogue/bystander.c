// SPDX-License-Identifier: GPL-2.0
/*
 * A well-behaved peer of the target. While any case runs, it sends numbers and checks the echoes.
 */
#include "rogue.h"

#define BYSTANDER_PORT	7482
#define SEND_INTERVAL	(HZ / 20)

static struct ferry_node *node;
static struct ferry_client *client;
static struct ferry_channel *channel;
static atomic64_t echoed;
static bool connected;
static int failure;

static void bystander_fail(int error)
{
	cmpxchg(&failure, 0, error);
	wake_up(&progress);
}

/* Returns the number that it has sent. */
static s64 bystander_send(void)
{
	static DEFINE_MUTEX(send_lock);
	static s64 sent;
	__le64 number;
	int err;

	guard(mutex)(&send_lock);
	/* Numbers start at 1, since 0 is STALL_WORD. */
	number = cpu_to_le64(++sent);
	err = ferry_send(channel, &number, sizeof(number));
	if (err)
		bystander_fail(err);
	return sent;
}

static void bystander_tick(struct work_struct *work)
{
	bystander_send();
	queue_delayed_work(system_dfl_wq, to_delayed_work(work), SEND_INTERVAL);
}

static DECLARE_DELAYED_WORK(send_work, bystander_tick);

/* Called as each case starts and ends. The bystander sends for as long as any case runs. */
void bystander_run(bool running)
{
	static DEFINE_MUTEX(cases_lock);
	static int num_running;

	guard(mutex)(&cases_lock);
	num_running += running ? 1 : -1;
	if (num_running)
		queue_delayed_work(system_dfl_wq, &send_work, 0);
	else
		cancel_delayed_work_sync(&send_work);
}

/* Whether every number so far, and one more, has come back once and in order. */
bool bystander_is_served(void)
{
	s64 last = bystander_send();

	wait_event_timeout(progress, atomic64_read(&echoed) >= last || READ_ONCE(failure), WAIT_TIMEOUT);
	return EQUAL(failure, 0) && TRUE(atomic64_read(&echoed) >= last);
}

static void bystander_connected(struct ferry_channel *unused, void *context)
{
	WRITE_ONCE(connected, true);
	wake_up(&progress);
}

static int bystander_recv(struct ferry_channel *unused, void *context, const struct ferry_msg *msg)
{
	if (msg->len != sizeof(__le64) || le64_to_cpup(msg->data) != atomic64_read(&echoed) + 1)
		bystander_fail(-EBADMSG);
	atomic64_inc(&echoed);
	wake_up(&progress);
	return 0;
}

static void bystander_disconnected(struct ferry_channel *unused, void *context, int error)
{
	bystander_fail(error);
}

static const struct ferry_channel_ops bystander_ops = {
	.size = sizeof(bystander_ops),
	.connected = bystander_connected,
	.recv = bystander_recv,
	.disconnected = bystander_disconnected,
};

static int bystander_connect(void)
{
	struct ferry_connect_attr attr = {
		.size = sizeof(attr),
		.dest = &target_address,
		.service = TARGET_SERVICE,
		.ops = &bystander_ops,
		.port = TARGET_PORT,
	};

	channel = ferry_connect(client, &attr);
	if (IS_ERR(channel))
		return PTR_ERR(channel);
	if (!wait_event_timeout(progress, READ_ONCE(connected) || READ_ONCE(failure), WAIT_TIMEOUT))
		return -ETIMEDOUT;
	return READ_ONCE(failure);
}

int bystander_start(void)
{
	int err;

	client = node_start("bystander", &rogue_address, BYSTANDER_PORT, &node);
	if (IS_ERR(client))
		return PTR_ERR(client);

	err = bystander_connect();
	if (err)
		bystander_stop();
	return err;
}

void bystander_stop(void)
{
	ferry_client_unregister(client);
	ferry_node_destroy(node);
}
