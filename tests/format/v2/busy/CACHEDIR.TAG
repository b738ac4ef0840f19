Signature: 8a477f597d28d172789f06886806bc55
# This is a digestfs store. Backup tools skip it for as long as this file is here.
