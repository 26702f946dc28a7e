#include "backend/selector.h"

#include <stdio.h>
#include <string.h>

static bool serves(const variant *candidate, pass_kind pass) {
    return candidate->serves & (1U << pass);
}

static const char *missing_feature(unsigned features, const op *o) {
    if (o->kind == OP_EXPERTS && (o->experts.routed.limit > 0 || o->experts.shared.limit > 0))
        return features & FEATURE_CLAMP ? NULL : "it cannot clamp a network's hidden values";
    if (o->kind == OP_INDEX && o->index.cache.pooled)
        return features & FEATURE_POOLS ? NULL : "it cannot pool the indexer's keys";
    if (o->kind == OP_ATTEND && o->attend.rope.n_dims == 0)
        return features & FEATURE_NO_ROPE ? NULL : "it needs RoPE";
    return NULL;
}

const char *variant_unsupported(const variant *candidate, const backend *device,
                                const op *operation) {
    if (!serves(candidate, operation->pass))
        return operation->pass == PASS_DECODE ? "serves only prefill" : "serves only decode";
    const char *missing = missing_feature(device->features, operation);
    return missing || !candidate->unsupported ? missing : candidate->unsupported(device, operation);
}

/* Adds an item to the list that ends the message. */
static void list_in_error(gloam_error *error, const char *separator, const char *item) {
    if (!error)
        return;
    const size_t used = strlen(error->message);
    snprintf(error->message + used, sizeof error->message - used, "%s%s", separator, item);
}

static gloam_status parse_kind(op_kind *kind, const char *request, gloam_error *error) {
    const size_t length = strcspn(request, "=");
    for (op_kind k = 0; k < OP_KIND_COUNT && request[length]; k++)
        if (strlen(op_kind_name(k)) == length && strncmp(op_kind_name(k), request, length) == 0) {
            *kind = k;
            return GLOAM_OK;
        }
    error_format(error, "kernel \"%s\" is not OP=VARIANT; the operations are", request);
    for (op_kind k = 0; k < OP_KIND_COUNT; k++)
        list_in_error(error, " ", op_kind_name(k));
    return GLOAM_ERROR_INPUT;
}

gloam_status selector_force(selector *choice, const char *request, gloam_error *error) {
    const backend *device = choice->backend;
    op_kind kind;
    TRY(parse_kind(&kind, request, error));
    const char *name = request + strlen(op_kind_name(kind)) + 1;
    bool found = false;
    for (size_t i = 0; i < device->n_variants; i++) {
        const variant *candidate = &device->variants[i];
        if (candidate->kind != kind || strcmp(candidate->name, name) != 0)
            continue;
        found = true;
        for (pass_kind pass = PASS_DECODE; pass <= PASS_PREFILL; pass++)
            if (serves(candidate, pass))
                choice->forced[kind][pass] = candidate;
    }
    if (found)
        return GLOAM_OK;
    error_format(error, "the %s back end has no %s variant \"%s\"; it has", device->name,
                 op_kind_name(kind), name);
    for (size_t i = 0; i < device->n_variants; i++)
        if (device->variants[i].kind == kind)
            list_in_error(error, " ", device->variants[i].name);
    return GLOAM_ERROR_INPUT;
}

static bool is_eligible(const selector *choice, const op *operation, const variant *candidate) {
    const variant *forced = choice->forced[operation->kind][operation->pass];
    return forced ? candidate == forced
                  : candidate->kind == operation->kind && serves(candidate, operation->pass);
}

static gloam_status refuse(const selector *choice, const op *operation, gloam_error *error) {
    const backend *device = choice->backend;
    error_format(error, "%s %s kernel of the %s back end can run \"%s\" in %s",
                 choice->forced[operation->kind][operation->pass] ? "no forced" : "no",
                 op_kind_name(operation->kind), device->name, operation->label,
                 pass_kind_name(operation->pass));
    for (size_t i = 0; i < device->n_variants; i++) {
        const variant *candidate = &device->variants[i];
        if (!is_eligible(choice, operation, candidate))
            continue;
        list_in_error(error, "; ", candidate->name);
        list_in_error(error, ": ", variant_unsupported(candidate, device, operation));
    }
    if (operation->layer >= 0)
        error_prefix(error, "layer %d", operation->layer);
    return GLOAM_ERROR_UNSUPPORTED;
}

gloam_status selector_choose(op *operation, const selector *choice, gloam_error *error) {
    const backend *device = choice->backend;
    for (size_t i = 0; i < device->n_variants; i++) {
        const variant *candidate = &device->variants[i];
        if (is_eligible(choice, operation, candidate) &&
            !variant_unsupported(candidate, device, operation)) {
            operation->variant = candidate;
            return GLOAM_OK;
        }
    }
    return refuse(choice, operation, error);
}

const char *selector_passed_over(const selector *choice, const op *operation,
                                 const variant *candidate) {
    if (candidate == operation->variant)
        return NULL;
    const char *reason = variant_unsupported(candidate, choice->backend, operation);
    if (reason)
        return reason;
    return choice->forced[operation->kind][operation->pass] ? "another is forced"
                                                            : "another is preferred";
}
