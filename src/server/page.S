/* The files of page/, each as a C string. */
#include "base/embed.inc"

.macro text name, path
    .globl \name
\name:
    .incbin "\path"
    .byte 0
.endm

text SYMBOL(page_index), "server/page/index.html"
text SYMBOL(page_style), "server/page/style.css"
text SYMBOL(page_icon), "server/page/icon.svg"
text SYMBOL(page_chat), "server/page/chat.js"
text SYMBOL(page_client), "server/page/client.js"
text SYMBOL(page_dom), "server/page/dom.js"
text SYMBOL(page_files), "server/page/files.js"
text SYMBOL(page_highlight), "server/page/highlight.js"
text SYMBOL(page_markdown), "server/page/markdown.js"
text SYMBOL(page_store), "server/page/store.js"
