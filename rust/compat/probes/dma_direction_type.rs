// SPDX-License-Identifier: GPL-2.0

use kernel::bindings::dma_data_direction;

pub const PROBE: dma_data_direction = dma_data_direction::DMA_TO_DEVICE;
