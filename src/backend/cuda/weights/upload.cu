/* Weights travel in pieces. While the card receives and repacks one, the host's threads gather the
 * next from the mapped file into pinned memory. */
#include "backend/cuda/weights/upload.cuh"

#include <string.h>

#include "backend/cuda/weights/packed.cuh"
#include "backend/cuda/weights/repack.cuh"
#include "base/pool.h"

struct Uploader {
    static constexpr size_t PIECE_BYTES = 32 << 20;
    static constexpr int N_PIECES = 3;

    thread_pool *pool;
    uint8_t *pinned;   /* [N_PIECES, PIECE_BYTES] */
    uint8_t *received; /* [PIECE_BYTES], on the card */
    cudaEvent_t sent[N_PIECES];
    int next;
};

namespace {

struct Piece {
    const matrix &host;
    size_t row_bytes;
    size_t first_strip; /* It is counted through all planes. */
    uint8_t *rows;
    const int32_t *planes; /* The planes that are counted, or NULL for all. */
};

void gather_strip(void *context, size_t index, int) {
    const Piece &piece = *(const Piece *)context;
    const matrix &m = piece.host;
    const size_t strip = piece.first_strip + index, per_plane = CEIL_DIV(m.n_out, STRIP_ROWS);
    const size_t first_row = strip % per_plane * STRIP_ROWS;
    const size_t n_rows = MIN((size_t)STRIP_ROWS, m.n_out - first_row);
    const size_t plane = piece.planes ? piece.planes[strip / per_plane] : strip / per_plane;
    const uint8_t *from =
        (const uint8_t *)m.data + plane * m.plane_bytes + first_row * piece.row_bytes;
    uint8_t *to = piece.rows + index * STRIP_ROWS * piece.row_bytes;
    memcpy(to, from, n_rows * piece.row_bytes);
    memset(to + n_rows * piece.row_bytes, 0, (STRIP_ROWS - n_rows) * piece.row_bytes);
}

/* An embedding table keeps its GGUF rows; other matrices become tiles. */
size_t strip_bytes(const matrix &m) {
    if (m.is_table)
        return STRIP_ROWS * quant_row_bytes(m.type, m.n_in);
    return (size_t)CEIL_DIV(m.n_in, TILE_COLUMNS) * tile_bytes(m.type);
}

size_t packed_plane_bytes(const matrix &m) {
    return CEIL_DIV(m.n_out, STRIP_ROWS) * strip_bytes(m);
}

} // namespace

size_t travelling_plane_bytes(const matrix &m) {
    return ROUND_UP(m.n_out, STRIP_ROWS) * quant_row_bytes(m.type, m.n_in);
}

bool travels_unchanged(const matrix &m) {
    return m.n_out % STRIP_ROWS == 0 && m.plane_bytes == travelling_plane_bytes(m);
}

void gather_planes(Device &device, uint8_t *to, const matrix &m, const int32_t *planes,
                   int n_planes) {
    Piece piece = {m, quant_row_bytes(m.type, m.n_in), 0, to, planes};
    pool_for(device.uploader->pool, n_planes * CEIL_DIV(m.n_out, STRIP_ROWS), gather_strip, &piece);
}

void touch_pages(Device &device, const mapped_file &file) {
    constexpr size_t PAGE = 4096, RUN = 8 << 20;
    const auto touch_run = [](void *context, size_t run, int) {
        const mapped_file &f = *(const mapped_file *)context;
        for (size_t at = run * RUN; at < MIN((run + 1) * RUN, f.size); at += PAGE)
            __atomic_load_n(f.bytes + at, __ATOMIC_ACQUIRE);
    };
    pool_for(device.uploader->pool, CEIL_DIV(file.size, RUN), touch_run, (void *)&file);
}

gloam_status uploader_open(Device &device, int n_threads, gloam_error *error) {
    Uploader &u = *(device.uploader = new Uploader());
    TRY(pool_open(&u.pool, n_threads, error));
    device.note(cudaMallocHost((void **)&u.pinned, u.N_PIECES * u.PIECE_BYTES));
    device.note(cudaMalloc((void **)&u.received, u.PIECE_BYTES));
    for (cudaEvent_t &event : u.sent)
        device.note(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    return device.report(error);
}

void uploader_close(Device &device) {
    for (const void *data : device.uploads)
        cudaFree((void *)data);
    if (Uploader *u = device.uploader) {
        for (cudaEvent_t event : u->sent)
            if (event)
                cudaEventDestroy(event);
        cudaFree(u->received);
        cudaFreeHost(u->pinned);
        pool_close(u->pool);
        delete u;
    }
}

size_t upload_bytes(const backend *, const matrix *host) {
    constexpr size_t DEVICE_PAGE = 2 << 20; /* Smaller allocations share these pages. */
    const size_t bytes = host->n_planes * packed_plane_bytes(*host);
    return bytes > DEVICE_PAGE / 2 ? ROUND_UP(bytes, DEVICE_PAGE) : bytes;
}

gloam_status upload_matrix(backend *base, matrix *uploaded, const matrix *host,
                           gloam_error *error) {
    Device &device = device_of(base);
    Uploader &u = *device.uploader;
    const matrix m = *host;
    const size_t row_bytes = quant_row_bytes(m.type, m.n_in);
    const size_t per_piece = u.PIECE_BYTES / (STRIP_ROWS * row_bytes);
    if (per_piece == 0)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "rows of %d weights are too long for CUDA",
                    m.n_in);
    uint8_t *strips;
    TRY(base->allocate(base, (void **)&strips, m.n_planes * packed_plane_bytes(m), error));
    device.uploads.insert(strips);
    *uploaded = {strips, m.type, m.n_in, m.n_out, m.n_planes, packed_plane_bytes(m), m.is_table};

    const size_t n_strips = (size_t)m.n_planes * CEIL_DIV(m.n_out, STRIP_ROWS);
    for (size_t first = 0; first < n_strips;
         first += per_piece, u.next = (u.next + 1) % u.N_PIECES) {
        const size_t count = MIN(per_piece, n_strips - first);
        uint8_t *to = strips + first * strip_bytes(m);
        Piece piece = {m, row_bytes, first, u.pinned + u.next * u.PIECE_BYTES};
        device.note(cudaEventSynchronize(u.sent[u.next]));
        pool_for(u.pool, count, gather_strip, &piece);
        device.note(cudaMemcpyAsync(m.is_table ? to : u.received, piece.rows,
                                    count * STRIP_ROWS * row_bytes, cudaMemcpyHostToDevice,
                                    device.stream));
        device.note(cudaEventRecord(u.sent[u.next], device.stream));
        if (!m.is_table)
            launch_repack(device, to, u.received, m.type, m.n_in, count);
    }
    device.uploading = true;
    return device.report(error);
}

void discard_matrix(backend *base, matrix *uploaded) {
    if (device_of(base).uploads.erase(uploaded->data))
        base->release(base, (void *)uploaded->data);
    *uploaded = {};
}
