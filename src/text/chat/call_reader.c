/* Values are not escaped, so a tag inside one is either quoted or a sign that the model left out
 * or repeated a tag. Quoted arguments nest, which tells the two apart. A call in which one tag is
 * missing or doubled is repaired if it has only one reading, and is otherwise given up. */
#include "text/chat/call_reader.h"

#include <ctype.h>

#include "base/sizes.h"
#include "text/chat/arguments.h"
#include "text/utf8.h"

/* These keep the time linear in the length of the reply. */
enum { MAX_PIECE_BYTES = 512, MAX_LOOKAHEADS = 64, MAX_LOOSE_KEYS = 64 };

/* A short text, without the layout around it, and the tag that follows it. */
typedef struct {
    text_view text;
    tag next;     /* NO_TAG if the piece is too long, or the output stops first. */
    bool is_last; /* The output stops first. */
    size_t end;   /* The offset after the tag. */
} piece;

static piece piece_at(text_view text, size_t start) {
    const text_view near = {text.bytes, MIN(text.length, start + MAX_PIECE_BYTES)};
    const size_t end = tagged_find(near, start);
    return (piece){.text = utf8_strip((text_view){text.bytes + start, end - start}),
                   .next = end < near.length ? tag_of_byte(text.bytes[end]) : NO_TAG,
                   .is_last = end == text.length && end - start < MAX_PIECE_BYTES,
                   .end = MIN(end + 1, near.length)};
}

static bool is_only(piece p, tag which) {
    return p.text.length == 0 && p.next == which;
}

static bool ends_turn(piece p, output_state output) {
    return p.is_last && p.text.length == 0 && output == OUTPUT_TURN_ENDED;
}

static bool contains_any(text_view text, const char *bytes) {
    for (size_t i = 0; i < text.length; i++)
        if (strchr(bytes, text.bytes[i])) /* A NUL counts too. */
            return true;
    return false;
}

bool call_can_name(text_view name) {
    return name.length > 0 && name.length < MAX_PIECE_BYTES / 2 && !contains_any(name, "<\n") &&
           utf8_strip(name).length == name.length;
}

/* A tool that is not on offer is passed on for the client to refuse, if it looks like a name. */
static bool is_name(const call_reader *c, text_view name) {
    bool is_word = true;
    for (size_t i = 0; i < name.length; i++)
        is_word &= isalnum((uint8_t)name.bytes[i]) || strchr("_-.:/", name.bytes[i]);
    return call_can_name(name) && (is_word || tool_named(c->tools, name));
}

static bool is_key(const call_reader *c, text_view key) {
    return key.length > 0 && (!contains_any(key, "<>\n\"=") ||
                              (!contains_any(key, "") && argument_is_named(c->parameters, key)));
}

static text_view span_of(text_view text, size_t start, size_t end) {
    return (text_view){text.bytes + start, end - start};
}

static text_view key_of(const call_reader *c, text_view text) {
    return span_of(text, c->value.key.start, c->value.key.end);
}

static bool may_be_text(const call_reader *c) {
    return !c->value.types || (c->value.types & MAY_BE_STRING);
}

/* Whether a key that stands inside the present value could be the call's next one. */
static bool could_follow(const call_reader *c, text_view text, text_view key) {
    const bool is_known = argument_types(c->parameters, key, NULL, false) != 0;
    return is_key(c, key) && !view_equals(key, key_of(c, text)) &&
           !json_object_getn(c->values, key.bytes, key.length) &&
           (is_known || !c->value.types || !may_be_text(c));
}

static void write_key(call_reader *c, text_view key) {
    buffer_append_text(&c->arguments, c->n_written++ ? ", \"" : "{\"");
    python_json_escape(&c->arguments, key);
    buffer_append_text(&c->arguments, "\": ");
}

/* Writes the arguments that were held back because their types depend on the others. */
static call_status close_call(call_reader *c, size_t end) {
    size_t index = 0;
    const char *key;
    json_t *value;
    json_object_foreach(c->values, key, value) {
        if (index++ < c->n_written)
            continue;
        write_key(c, view_of(key));
        argument_write(&c->arguments, view_of_json(value),
                       argument_types(c->parameters, view_of(key), c->values, true));
    }
    buffer_append_text(&c->arguments, c->n_written ? "}" : "{}");
    c->n_read = end;
    return CALL_WHOLE;
}

static call_status go_to(call_reader *c, call_place place, size_t offset) {
    c->place = place;
    c->n_read = offset;
    return CALL_PENDING;
}

static call_status read_name(call_reader *c, text_view text, output_state output) {
    const piece name = piece_at(text, c->n_read);
    if (is_only(name, TAG_CALL))
        return go_to(c, CALL_IN_NAME, name.end);
    const bool is_plausible = is_name(c, name.text);
    const bool is_cut = output == OUTPUT_CUT_OFF && (is_plausible || name.text.length == 0);
    if (name.is_last && (output == OUTPUT_GOES_ON || is_cut))
        return CALL_PENDING;
    if (!is_plausible || !name.next || name.next == TAG_CALL)
        return CALL_ABSENT;
    buffer_append(&c->name, name.text.bytes, name.text.length);
    c->parameters = tool_parameters(c->tools, name.text);
    c->has_lines = text.bytes[name.end - 2] == '\n';
    c->values = json_object();
    if (name.next == TAG_CALL_END)
        return close_call(c, name.end);
    return name.next == TAG_KEY ? go_to(c, CALL_IN_KEY, name.end) : CALL_GARBLED;
}

static call_status open_value(call_reader *c, text_view text, text_view key, size_t start,
                              bool lacks_opening_tag) {
    memset(&c->value, 0, sizeof c->value);
    c->value.key.start = (size_t)(key.bytes - text.bytes);
    c->value.key.end = c->value.key.start + key.length;
    c->value.types = argument_types(c->parameters, key, c->values, false);
    c->value.start = start;
    c->value.lacks_opening_tag = lacks_opening_tag;
    c->value.is_streamed = c->value.types == MAY_BE_STRING && !lacks_opening_tag &&
                           c->n_written == json_object_size(c->values) &&
                           !json_object_getn(c->values, key.bytes, key.length);
    if (c->value.is_streamed) {
        write_key(c, key);
        buffer_append_text(&c->arguments, "\"");
    }
    return go_to(c, CALL_IN_VALUE, start);
}

static call_status read_key(call_reader *c, text_view text, output_state output) {
    const piece key = piece_at(text, c->n_read);
    if (is_only(key, TAG_KEY))
        return go_to(c, CALL_IN_KEY, key.end);
    size_t start = key.end;
    piece next = piece_at(text, start);
    if (is_only(next, TAG_KEY_END))
        next = piece_at(text, start = next.end);
    if (key.is_last || (key.next == TAG_KEY_END && next.is_last))
        return output == OUTPUT_TURN_ENDED ? CALL_GARBLED : CALL_PENDING;
    if (!is_key(c, key.text) || (key.next != TAG_KEY_END && key.next != TAG_VALUE))
        return CALL_GARBLED;
    if (key.next == TAG_VALUE)
        return open_value(c, text, key.text, key.end, false);
    if (is_only(next, TAG_VALUE))
        return open_value(c, text, key.text, next.end, false);
    return open_value(c, text, key.text, start + (c->has_lines && text.bytes[start] == '\n'), true);
}

/* Where the value ends if the tag at `offset` follows it directly. */
static size_t before_layout(const call_reader *c, text_view text, size_t offset) {
    return offset - (c->has_lines && offset > c->value.start && text.bytes[offset - 1] == '\n');
}

/* A string goes out as it comes, but only up to its first tag, where it may turn out to end. */
static void stream_value(call_reader *c, text_view text) {
    const size_t start = c->value.start + c->value.n_streamed;
    const size_t end = before_layout(c, text, c->value.first_tag ? c->value.first_tag : c->n_read);
    if (c->value.is_streamed && end > start) {
        python_json_escape(&c->arguments, span_of(text, start, end));
        c->value.n_streamed += end - start;
    }
}

/* Whether the tags in a value could as well be the remains of further arguments or calls. Unless
 * `nests`, not every argument that it quotes is closed. */
static bool is_in_doubt(const call_reader *c, text_view text, text_view value, bool nests) {
    const text_view bare = utf8_strip(value);
    int n_open = 0, n_loose_keys = 0;
    for (size_t at = tagged_find(value, 0); at < value.length; at = tagged_find(value, at + 1)) {
        const tag which = tag_of_byte(value.bytes[at]);
        const piece next = piece_at(value, at + 1);
        const bool ends_key = next.next == TAG_KEY_END || next.next == TAG_VALUE;
        const bool is_quoted =
            nests && next.next == TAG_KEY_END && is_only(piece_at(value, next.end), TAG_VALUE);
        n_open += (which == TAG_VALUE) - (which == TAG_VALUE_END);
        const bool follows_value = which == TAG_VALUE_END && n_open < 0;
        const bool is_loose_key = ends_key && (follows_value || (which == TAG_KEY && !is_quoted));
        if ((is_loose_key &&
             (n_loose_keys++ == MAX_LOOSE_KEYS || could_follow(c, text, next.text) ||
              (follows_value && next.text.length == 0))) ||
            (which == TAG_CALL && !nests && next.next == TAG_KEY && is_name(c, next.text)))
            return true;
    }
    /* A string that starts or ends with an odd tag of its own looks like one with a doubled tag. */
    return (n_open > 0 && tag_of_byte(bare.bytes[0]) == TAG_VALUE) ||
           (n_open < 0 && tag_of_byte(bare.bytes[bare.length - 1]) == TAG_VALUE_END);
}

/* JSON neither starts nor ends with a tag, so there such a tag was doubled. */
static text_view without_doubled_tags(text_view value) {
    const text_view bare = utf8_strip(value);
    if (bare.length > 1 && tag_of_byte(bare.bytes[0]) == TAG_VALUE)
        return view_from(bare, 1);
    if (bare.length > 1 && tag_of_byte(bare.bytes[bare.length - 1]) == TAG_VALUE_END)
        return (text_view){bare.bytes, bare.length - 1};
    return value;
}

/* False if the key already has another value. */
static bool keep_value(call_reader *c, text_view key, text_view value) {
    const json_t *earlier = json_object_getn(c->values, key.bytes, key.length);
    if (earlier)
        return view_equals(view_of_json(earlier), value);
    const bool is_next = c->n_written == json_object_size(c->values);
    c->arguments.failed |=
        json_object_setn_new(c->values, key.bytes, key.length, json_of_view(value)) != 0;
    if (c->value.is_streamed) {
        python_json_escape(&c->arguments, view_from(value, c->value.n_streamed));
        buffer_append_text(&c->arguments, "\"");
    } else if (is_next && !argument_depends_on_others(c->parameters, c->value.types)) {
        write_key(c, key);
        const unsigned narrowed =
            argument_types(c->parameters, key, c->values, false) & c->value.types;
        argument_write(&c->arguments, value, narrowed ? narrowed : c->value.types);
    }
    return true;
}

/* Takes the value that ends at `end`. False if that reading is in doubt. */
static bool take_value(call_reader *c, text_view text, size_t end, bool nests) {
    text_view value = span_of(text, c->value.start, end);
    if (!may_be_text(c))
        value = without_doubled_tags(value);
    buffer spelled = {0};
    tagged_spell(&spelled, value);
    const text_view plain = view_of_buffer(&spelled);
    const bool has_tags = tagged_find(text, c->value.start) < end;
    const bool is_sure =
        !has_tags || (!c->value.lacks_opening_tag &&
                      (may_be_text(c) ? !is_in_doubt(c, text, value, nests)
                                      : argument_is_of_types(plain, c->value.types)));
    c->arguments.failed |= spelled.failed;
    const bool is_taken = is_sure && !spelled.failed && keep_value(c, key_of(c, text), plain);
    buffer_free(&spelled);
    return is_taken;
}

/* Whether the next key, the end of the call, or the next call comes here. */
static bool can_follow_value(piece next, output_state output) {
    return is_only(next, TAG_KEY) || is_only(next, TAG_CALL_END) || is_only(next, TAG_CALL) ||
           ends_turn(next, output);
}

static call_status close_value(call_reader *c, text_view text, size_t end, piece next, bool nests) {
    if (!take_value(c, text, end, nests))
        return CALL_GARBLED;
    if (next.next == TAG_KEY)
        return go_to(c, CALL_IN_KEY, next.end);
    return close_call(c, next.end - (next.next == TAG_CALL));
}

/* The turn has ended, and no tag closes the value. Either one tag is missing at the value's first
 * tag, or the value quotes the start of an argument alone. */
static call_status repair_value(call_reader *c, text_view text) {
    const size_t first = c->value.first_tag;
    if (!first || c->value.lacks_opening_tag)
        return CALL_GARBLED;
    const tag which = tag_of_byte(text.bytes[first]);
    const piece next = piece_at(text, first + 1), tag_alone = piece_at(text, first);
    const bool is_head = next.next == TAG_KEY_END && is_only(piece_at(text, next.end), TAG_VALUE);
    if (which == TAG_VALUE_END && is_head)
        return take_value(c, text, first, true) ? go_to(c, CALL_IN_KEY, first + 1) : CALL_GARBLED;
    if ((which == TAG_KEY && is_head && could_follow(c, text, next.text)) ||
        (which == TAG_CALL_END && (is_only(next, TAG_CALL) || ends_turn(next, OUTPUT_TURN_ENDED))))
        return close_value(c, text, before_layout(c, text, first), tag_alone, true);
    const char *closing = memchr(text.bytes + first, TAG_VALUE_END, text.length - first);
    const size_t end = closing ? (size_t)(closing - text.bytes) : 0;
    if (!closing || !can_follow_value(piece_at(text, end + 1), OUTPUT_TURN_ENDED))
        return CALL_GARBLED;
    return close_value(c, text, end, piece_at(text, end + 1), false);
}

/* The value ends at the first closing tag that is not a quoted argument's, if the call can go on
 * after that tag. */
static call_status read_value(call_reader *c, text_view text, output_state output) {
    for (; (c->n_read = tagged_find(text, c->n_read)) < text.length; c->n_read++) {
        const size_t at = c->n_read, last = c->value.last_tag;
        const tag which = tag_of_byte(text.bytes[at]);
        c->value.first_tag = c->value.first_tag ? c->value.first_tag : at;
        stream_value(c, text);
        if (which == TAG_VALUE_END && c->value.n_quoted == 0) {
            const piece next = piece_at(text, at + 1);
            if (can_follow_value(next, output))
                return close_value(c, text, at, next, true);
            if (next.is_last && output != OUTPUT_TURN_ENDED)
                return CALL_PENDING;
        } else if (which == TAG_VALUE_END) {
            c->value.n_quoted--;
        } else if (last && tag_of_byte(text.bytes[last]) == TAG_KEY_END) {
            c->value.n_quoted += is_only(piece_at(text, last + 1), TAG_VALUE);
        }
        if (c->n_lookaheads == MAX_LOOKAHEADS)
            return CALL_GARBLED;
        c->value.last_tag = at;
    }
    stream_value(c, text);
    if (output != OUTPUT_TURN_ENDED)
        return CALL_PENDING;
    c->n_lookaheads += c->n_lookaheads < MAX_LOOKAHEADS;
    return repair_value(c, text);
}

call_status call_read_tags(call_reader *c, text_view text, output_state output) {
    static call_status (*const readers[])(call_reader *, text_view, output_state) = {
        [CALL_IN_NAME] = read_name, [CALL_IN_KEY] = read_key, [CALL_IN_VALUE] = read_value};
    for (;;) {
        const call_place place = c->place;
        const size_t n_read = c->n_read;
        const call_status status = readers[place](c, text, output);
        if (status != CALL_PENDING || (c->place == place && c->n_read == n_read))
            return status;
    }
}

/* Moves on to the end of the JSON object. False at a tag outside its strings. */
static bool scan_json(call_reader *c, text_view text) {
    while (!c->json.is_closed && c->n_read < text.length) {
        const char byte = text.bytes[c->n_read];
        const bool escapes = c->json.in_string && byte == '\\';
        if (escapes && c->n_read + 1 == text.length)
            break;
        c->n_read += 1 + escapes;
        c->json.in_string ^= byte == '"';
        if (c->json.in_string)
            continue;
        if (tag_of_byte(byte))
            return false;
        c->json.depth += (byte == '{') - (byte == '}');
        c->json.is_closed = c->json.depth == 0;
    }
    return true;
}

/* Some models write "parameters", or put the arguments in a string, as the APIs do. */
static call_status take_json(call_reader *c, const json_t *call) {
    const json_t *name = json_object_get(call, "name");
    json_t *given = json_object_get(call, "arguments"), *arguments = NULL;
    given = given ? given : json_object_get(call, "parameters");
    if (json_is_string(given))
        python_json_read(&arguments, view_of_json(given), NULL);
    else
        arguments = given ? json_incref(given) : json_object();
    const bool is_call = python_json_is_text(name) && is_name(c, view_of_json(name)) &&
                         json_is_object(arguments) && json_object_size(call) == (given ? 2 : 1);
    if (is_call) {
        buffer_append_text(&c->name, json_string_value(name));
        python_json_write(&c->arguments, arguments);
    }
    json_decref(arguments);
    return is_call ? CALL_WHOLE : CALL_GARBLED;
}

call_status call_read_json(call_reader *c, text_view text, output_state output) {
    while (c->place == CALL_IN_NAME) {
        if (c->n_read == text.length)
            return output == OUTPUT_TURN_ENDED ? CALL_ABSENT : CALL_PENDING;
        const char byte = text.bytes[c->n_read];
        if (byte == '{')
            go_to(c, CALL_IN_VALUE, c->value.start = c->n_read);
        else if (tag_of_byte(byte) == TAG_CALL || (byte && strchr(CALL_LAYOUT, byte)))
            c->n_read++;
        else
            return CALL_ABSENT;
    }
    if (!scan_json(c, text))
        return CALL_GARBLED;
    const piece next = piece_at(text, c->n_read);
    if ((!c->json.is_closed || next.is_last) && output != OUTPUT_TURN_ENDED)
        return CALL_PENDING;
    if (!c->json.is_closed || !can_follow_value(next, output) || next.next == TAG_KEY)
        return CALL_GARBLED;
    buffer spelled = {0};
    json_t *call;
    tagged_spell(&spelled, span_of(text, c->value.start, c->n_read));
    python_json_read(&call, view_of_buffer(&spelled), NULL);
    const call_status status = take_json(c, call);
    json_decref(call);
    buffer_free(&spelled);
    c->n_read = next.end - (next.next == TAG_CALL);
    return status;
}

void call_reader_reset(call_reader *c) {
    buffer_free(&c->name);
    buffer_free(&c->arguments);
    json_decref(c->values);
    *c = (call_reader){.tools = c->tools, .n_lookaheads = c->n_lookaheads};
}
