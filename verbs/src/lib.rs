//! Safe verbs objects, and links made of one QP per source port.
