// SPDX-License-Identifier: GPL-2.0

bool ferry_helper_crypto_memneq(const void *a, const void *b, size_t size)
{
	return crypto_memneq(a, b, size);
}

void ferry_helper_memzero_explicit(void *bytes, size_t size)
{
	memzero_explicit(bytes, size);
}

int ferry_helper_x25519_generate(u8 *secret, u8 *public)
{
	int error = get_random_bytes_wait(secret, CURVE25519_KEY_SIZE);

	if (error)
		return -EINTR;
	curve25519_clamp_secret(secret);
	return curve25519_generate_public(public, secret) ? 0 : -EAGAIN;
}
