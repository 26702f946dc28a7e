#include <stdio.h>
#include <string.h>

#include "base/os/file.h"
#include "base/sizes.h"
#include "format/gguf_writer.h"
#include "support/gguf_checks.h"
#include "support/rewrite.h"
#include "support/test.h"

static void rewriting_a_file_gives_the_same_bytes(void **state) {
    (void)state;
    gloam_error error;
    rewrite *edit = rewrite_open(TINY_DSA);
    mapped_file copy;
    assert_ok(os_map_file(&copy, rewrite_save(edit, "copy.gguf").text, &error), &error);
    assert_int_equal(copy.size, edit->source->bytes);
    assert_int_equal(memcmp(copy.bytes, edit->source->parts->bytes, copy.size), 0);
    os_unmap_file(&copy);
    rewrite_close(edit);
}

static void other_files_are_named_for_what_they_are(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"a.gguf", "", "it is empty"},
        {"a.gguf", "GG", "not a GGUF file"},
        {"a.gguf", "version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "LFS pointer"},
        {"a.gguf", "\xEF\xBB\xBF\r\n<!DOCTYPE html>", "HTML page"},
        {"a.gguf", "12345678{\"w\":{\"dtype\":\"BF16\"", "safetensors"},
        {"a.gguf.part1of3", "GGUF\3", "join them"},
        {"a.gguf.part2of3", "anything", "join them"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_gguf_refused(scratch_write(cases[i][0], cases[i][1], strlen(cases[i][1])).text,
                            cases[i][2]);
    assert_gguf_refused(scratch_path("absent.gguf").text, "absent.gguf: No such file");
    assert_gguf_refused(scratch_path("").text, "is a directory");
}

typedef struct __attribute__((packed)) {
    uint64_t name_length;
    char name;
    uint32_t n_dims;
    uint64_t ne[2];
    uint32_t type;
    uint64_t offset;
} tensor_entry;

/* A file's header, laid out by hand: an array of two U32, and two tensors. */
typedef struct __attribute__((packed)) {
    char magic[4];
    uint32_t version;
    uint64_t n_tensors, n_values, key_length;
    char key;
    uint32_t type, element_type;
    uint64_t count;
    uint32_t elements[2];
    tensor_entry a, b;
} small_header;

static const small_header valid_header = {{'G', 'G', 'U', 'F'},
                                          3,
                                          2,
                                          1,
                                          1,
                                          'k',
                                          GGUF_ARRAY,
                                          GGUF_U32,
                                          2,
                                          {7, 8},
                                          {1, 'a', 2, {32, 2}, TYPE_Q8_0, 0},
                                          {1, 'b', 2, {4, 1}, TYPE_F32, 96}};

enum { SMALL_DATA_START = 160, SMALL_FILE_BYTES = SMALL_DATA_START + 96 + 16 };

static void each_bad_field_is_reported(void **state) {
    (void)state;
#define FIELD(name) offsetof(small_header, name), sizeof valid_header.name
    static const struct {
        size_t at, size;
        uint64_t value;
        const char *words; /* NULL: valid */
    } cases[] = {
        {FIELD(version), 2, NULL},
        {FIELD(version), 1, "version 1"},
        {FIELD(version), 0x03000000, "big-endian"},
        {FIELD(n_tensors), 1ULL << 60, "claims 1152921504606846976 tensors"},
        {FIELD(n_values), 1000, "cut off or corrupt"},
        {FIELD(key_length), UINT64_MAX, "cut off or corrupt"},
        {FIELD(type), 13, "key k: unknown value type 13"},
        {FIELD(element_type), GGUF_ARRAY, "arrays of arrays"},
        {FIELD(count), 1ULL << 62, "key k: the file is cut off or corrupt"},
        {FIELD(b.name), 'a', "tensor a appears twice"},
        {FIELD(a.n_dims), 6, "6 dimensions"},
        {FIELD(a.ne[0]), 33, "not whole Q8_0 blocks"},
        {FIELD(a.ne[1]), 1ULL << 59, "size overflows"},
        {FIELD(a.ne[1]), UINT64_MAX, "size overflows"},
        {FIELD(a.ne[1]), 3, "tensor b: it overlaps"},
        {FIELD(a.type), 34, "tensor a: type 34 (TQ1_0)"},
        {FIELD(a.type), 229, "(IQ1_M_R4) is not supported"},
        {FIELD(a.type), 208, "rows, but Q8_0_R8 interleaves 8"},
        {FIELD(a.type), UINT32_MAX, "(unknown)"},
        {FIELD(b.offset), 80, "not aligned"},
        {FIELD(b.offset), UINT64_MAX - 31, "offset overflows"},
        {FIELD(b.ne[0]), 5, "tensor b: it ends at byte 276, but the file is cut off at 272"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        uint8_t bytes[SMALL_FILE_BYTES] = {0};
        memcpy(bytes, &valid_header, sizeof valid_header);
        memcpy(bytes + cases[i].at, &cases[i].value, cases[i].size);
        gloam_error error;
        gguf *file;
        const gloam_status status = gguf_open_memory(&file, bytes, sizeof bytes, &error);
        if (cases[i].words)
            assert_fails_with(status, &error, cases[i].words);
        else
            assert_ok(status, &error);
        gguf_close(file);
    }
}

static void a_tensor_may_exceed_4_gib_and_lie_beyond_it(void **state) {
    (void)state;
    small_header header = valid_header;
    header.a.ne[1] = 1 << 28;
    header.b.offset = 34ULL << 28;
    const scratch_name path = scratch_write("sparse.gguf", &header, sizeof header);
    const float weights[4] = {1, 2, 3, 4};
    scratch_write_at("sparse.gguf", SMALL_DATA_START + header.b.offset, weights, sizeof weights);

    gloam_error error;
    gguf *file;
    assert_ok(gguf_open(&file, path.text, &error), &error);
    assert_int_equal(gguf_find_tensor(file, "a")->bytes, 34ULL << 28);
    assert_memory_equal(gguf_find_tensor(file, "b")->data, weights, sizeof weights);
    gguf_close(file);
}

static void values_are_read_whatever_their_width(void **state) {
    (void)state;
    rewrite *edit = rewrite_open(TINY_FLASH);
    rewrite_integer(edit, "i8", GGUF_I8, -5);
    rewrite_integer(edit, "u16", GGUF_U16, 65535);
    rewrite_integer(edit, "u64", GGUF_U64, -1);
    gloam_error error;
    gguf *file;
    assert_ok(gguf_open(&file, rewrite_save(edit, "a.gguf").text, &error), &error);
    int64_t integer = 9;
    float real;
    assert_ok(gguf_get_integer(&integer, file, "absent", 0, 1, &error), &error);
    assert_int_equal(integer, 9);
    assert_ok(gguf_get_integer(&integer, file, "u16", 0, 65535, &error), &error);
    assert_int_equal(integer, 65535);
    assert_ok(gguf_get_real(&real, file, "i8", -9, 9, &error), &error);
    assert_true(real == -5);
    assert_fails_with(gguf_get_integer(&integer, file, "i8", 0, 9, &error), &error, "i8 is -5");
    assert_fails_with(gguf_get_integer(&integer, file, "u64", -9, 9, &error), &error, "u64 must");
    assert_fails_with(gguf_get_real(&real, file, "general.name", 0, 1, &error), &error, "a number");
    assert_fails_with(gguf_get_string(&(gguf_string){0}, file, "i8", &error), &error, "a string");
    gguf_close(file);

    edit->values[1].key = edit->values[0].key;
    assert_gguf_refused(rewrite_save(edit, "a.gguf").text,
                        "key general.architecture appears twice");
    rewrite_close(edit);
}

static void a_split_file_opens_from_any_part_and_through_links(void **state) {
    (void)state;
    rewrite *edit = rewrite_open(TINY_FLASH);
    const scratch_name first = rewrite_save_split(edit, 3), blob = scratch_path("blob");
    assert_int_equal(os_rename(first.text, blob.text, NULL), 0);
    assert_gguf_refused(blob.text, "its name must end in -00001-of-00003.gguf");
    assert_int_equal(os_set_link(first.text, "blob", NULL), 0);
    assert_gguf_tensors(first.text, edit->source);
    assert_gguf_tensors(scratch_path("split-00003-of-00003.gguf").text, edit->source);
    rewrite_close(edit);
}

static void a_bad_part_is_named(void **state) {
    (void)state;
    rewrite *edit = rewrite_open(TINY_FLASH);
    const scratch_name first = rewrite_save_split(edit, 3);
    const scratch_name second = scratch_path("split-00002-of-00003.gguf"),
                       third = scratch_path("split-00003-of-00003.gguf");
    scratch_resize("split-00003-of-00003.gguf", 100000);
    assert_gguf_refused(first.text, "split-00003-of-00003.gguf: tensor");
    assert_int_equal(os_rename(second.text, third.text, NULL), 0);
    assert_gguf_refused(first.text, "split-00002-of-00003.gguf: No such file");
    assert_int_equal(os_set_link(second.text, os_file_name(third.text), NULL), 0);
    assert_gguf_refused(first.text, "split-00003-of-00003.gguf says that it is part 2 of 3");
    assert_true(os_remove(first.text));
    assert_gguf_refused(second.text, "split-00001-of-00003.gguf: No such file");

    assert_true(os_remove(second.text));
    edit->tensors[0].name = edit->tensors[edit->n_tensors - 1].name;
    assert_gguf_refused(rewrite_save_split(edit, 3).text, "appears twice");

    assert_int_equal(os_rename(first.text, scratch_path("kept").text, NULL), 0);
    edit->n_tensors--;
    rewrite_save_split(edit, 3);
    assert_int_equal(os_rename(scratch_path("kept").text, first.text, NULL), 0);
    assert_gguf_refused(first.text, "split.tensors.count");
    rewrite_close(edit);
}

/* Comparing each name with every other would take minutes. */
static void very_many_tensors_open(void **state) {
    (void)state;
    enum { N = 200000 };
    static uint32_t names[N];
    static gguf_tensor tensors[N];
    for (uint32_t i = 0; i < N; i++) {
        names[i] = i;
        tensors[i] = (gguf_tensor){.name = {(const char *)&names[i], sizeof i}, .n_dims = 1};
    }
    const scratch_name path = scratch_path("many.gguf");
    gloam_error error;
    gguf_writer *writer;
    assert_ok(gguf_writer_open(&writer, path.text, NULL, 0, tensors, N, &error), &error);
    assert_ok(gguf_writer_commit(writer, &error), &error);
    gguf_writer_close(writer);
    gguf *file;
    assert_ok(gguf_open(&file, path.text, &error), &error);
    assert_int_equal(file->n_tensors, N);
    gguf_close(file);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(rewriting_a_file_gives_the_same_bytes),
        scratch_test(other_files_are_named_for_what_they_are),
        cmocka_unit_test(each_bad_field_is_reported),
        scratch_test(a_tensor_may_exceed_4_gib_and_lie_beyond_it),
        scratch_test(values_are_read_whatever_their_width),
        scratch_test(a_split_file_opens_from_any_part_and_through_links),
        scratch_test(a_bad_part_is_named),
        scratch_test(very_many_tensors_open),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
