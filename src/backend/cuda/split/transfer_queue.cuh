/* Absent experts on their way to the card. They travel as GGUF blocks, on a stream of their own and
 * a few at a time, and wait in a ring of landing places until the main stream has used them. */
#pragma once

#include "backend/cuda/device.cuh"

extern "C" {
#include "backend/split/split.h"
#include "ops/matrices.h"
}

constexpr int MOST_TRANSFER_EXPERTS = 16, N_TRANSFERS = 4;

/* Experts of one layer that travel together. */
struct Transfer {
    split_layer *layer;
    int n_experts;
    int32_t experts[MOST_TRANSFER_EXPERTS];
    bool stays; /* They replace resident experts. Otherwise they serve one pass. */
    int32_t replaced[MOST_TRANSFER_EXPERTS];
};

/* The size of a transfer, chosen for the layer with the largest experts. */
struct TransferSizes {
    int transfer_experts = MOST_TRANSFER_EXPERTS;
    size_t landing_bytes = 0;

    explicit TransferSizes(const expert_split &);
};

/* Transfers leave the ring in the order in which they were sent. */
class TransferQueue {
  public:
    const TransferSizes sizes;

    /* Takes its buffers from the host's pinned memory and from the card's. */
    TransferQueue(Device &, expert_split &, Scratch &on_host, Scratch &on_card);
    void open();
    void close();

    int count() const {
        return n_sent - n_unloaded;
    }
    const Transfer &operator[](int index) const {
        return place(index).transfer;
    }
    bool has_arrived(int index) const;

    /* There must be fewer than N_TRANSFERS. */
    void send(const Transfer &);

    /* These act on the first transfer, in the order of the main stream. Once it has arrived, its
     * experts lie in planes 0, 1 and so on of what is returned, until it is dropped. */
    ffn await_first();
    void unload_residents(); /* It drops the transfer too. */
    void drop();

  private:
    struct Place {
        Transfer transfer;
        uint8_t *staged, *landed; /* The first is on the host, and the second on the card. */
        cudaEvent_t left, arrived, unloaded;
        double staging_seconds;
        size_t untimed_bytes; /* The bytes sent, until the copy's time has been read. */
    };

    Device &device;
    expert_split &split;
    cudaStream_t stream = nullptr;
    Place places[N_TRANSFERS] = {};
    unsigned n_sent = 0, n_unloaded = 0;
    size_t n_locked = 0; /* This many of the split's files are locked in memory. */

    const Place &place(int index) const {
        return places[(n_unloaded + index) % N_TRANSFERS];
    }
    bool can_send_directly(const matrix &) const;
    void learn_pace(Place &);
};
