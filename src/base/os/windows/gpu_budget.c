/* The budget that Windows' display driver gives this process on a card. */
#define COBJMACROS
#include <dxgi1_4.h>
#include <string.h>

#include "base/os/library.h"
#include "base/os/memory.h"
#include "base/sizes.h"

static size_t room_on(IDXGIFactory4 *factory, LUID luid) {
    IDXGIAdapter3 *card;
    if (FAILED(IDXGIFactory4_EnumAdapterByLuid(factory, luid, &IID_IDXGIAdapter3, (void **)&card)))
        return SIZE_MAX;
    DXGI_QUERY_VIDEO_MEMORY_INFO memory;
    const HRESULT result =
        IDXGIAdapter3_QueryVideoMemoryInfo(card, 0, DXGI_MEMORY_SEGMENT_GROUP_LOCAL, &memory);
    IDXGIAdapter3_Release(card);
    return FAILED(result) ? SIZE_MAX : memory.Budget - MIN(memory.Budget, memory.CurrentUsage);
}

/* DXGI is loaded only now, since it brings the whole windowing system with it. */
size_t os_gpu_budget_bytes(const char luid[8]) {
    os_library *dxgi;
    if (os_library_open(&dxgi, "dxgi.dll", NULL) != GLOAM_OK)
        return SIZE_MAX;
    HRESULT(WINAPI * create)(REFIID, void **) = os_library_symbol(dxgi, "CreateDXGIFactory1");
    IDXGIFactory4 *factory;
    size_t room = SIZE_MAX;
    if (create && SUCCEEDED(create(&IID_IDXGIFactory4, (void **)&factory))) {
        LUID card;
        memcpy(&card, luid, sizeof card);
        room = room_on(factory, card);
        IDXGIFactory4_Release(factory);
    }
    os_library_close(dxgi);
    return room;
}
