"""How the page looks: on a desktop, on a phone and in print."""

STYLESHEET = """
html { scroll-padding-top: 3.2rem; -webkit-text-size-adjust: 100%; text-size-adjust: 100% }
body {
  font: 17px/1.55 Charter, "Bitstream Charter", Georgia, serif;
  color: #1a1a1a; background: white;
  max-width: 56rem; margin: 2.5rem auto 4rem; padding: 0 1rem; overflow-wrap: anywhere;
}
h1, h2, h3, h4, .bar, .byline, .caution, figcaption, summary, table, dl {
  font-family: system-ui, sans-serif;
}
h1, h2, h3, h4 { line-height: 1.25 }
h1 { font-size: 2rem }
h2 { font-size: 1.5rem; margin-bottom: .4rem }
h3 { font-size: 1.15rem; margin-top: 2.4rem }
h4 { font-size: 1rem }
p, li, figcaption { max-width: 46rem }
a { color: #005a8e }
small { display: block; font-size: .9rem; font-weight: normal; margin-top: .2rem }

#contents li { margin: 1.1rem 0 }
#contents a { font-weight: bold }
#contents p { margin: .15rem 0; font-size: .95rem }
#contents .byline, .byline { color: #595959; font-size: .8rem; margin-top: 0 }

section { margin-top: 4rem; scroll-margin-top: -3.2rem }
.bar {
  position: sticky; top: 0; z-index: 1; display: flex; gap: 1.2rem; overflow-x: auto;
  background: white; border-bottom: 1px solid #999; font-size: .85rem; white-space: nowrap;
}
.bar a { padding: .7rem 0; text-decoration: none }
.bar a:nth-child(2) { color: inherit; font-weight: bold; margin-right: auto }
.answer { font-size: 1.1rem; border-left: 3px solid #0072b2; padding-left: 1rem }
#contents .caution, .caution { font-size: .85rem; background: #fdf3dc; padding: .4rem .7rem }

figure { margin: 2rem 0 }
img { display: block; max-width: 100%; height: auto }
figcaption { font-size: .85rem; color: #333; margin: .6rem 0 }
summary { font-size: .85rem; color: #005a8e; cursor: pointer; padding: .3rem 0 }
/* A shadow shows at each side that has more to scroll to. */
.scrolls {
  overflow-x: auto;
  background:
    linear-gradient(to right, white 50%, #fff0) left / 2rem 100% no-repeat local,
    linear-gradient(to left, white 50%, #fff0) right / 2rem 100% no-repeat local,
    linear-gradient(to right, #0003, #0000) left / .7rem 100% no-repeat,
    linear-gradient(to left, #0003, #0000) right / .7rem 100% no-repeat;
}
table {
  border-collapse: collapse; border-block: 1.5px solid #333; overflow-wrap: normal;
  font-size: .8rem; line-height: 1.35; font-variant-numeric: tabular-nums;
}
th, td { padding: .2rem .55rem; text-align: left }
th { border-bottom: 1px solid #333; vertical-align: bottom }
td { white-space: nowrap }
tbody tr:nth-child(even) { background: #0000000a }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .25rem 1rem; font-size: .8rem }
dt { color: #595959 }
dd { margin: 0 }

@media (max-width: 40rem) {
  body { font-size: 16px; margin-top: 1.5rem }
  h1 { font-size: 1.6rem }
  h2 { font-size: 1.25rem }
  ol, ul { padding-left: 1.4rem }
  .bar { gap: 0; justify-content: space-between; font-size: .75rem }
  .bar a:nth-child(2) { display: none }
  dl { display: block }
  dd { margin-bottom: .4rem }
}
@media print {
  .bar { display: none }
  section { break-before: page }
  figure:has(img) { break-inside: avoid }
  h2, h3, h4 { break-after: avoid }
  td { white-space: normal }
  table { font-size: .65rem }
  details::details-content { content-visibility: visible }
}
"""
