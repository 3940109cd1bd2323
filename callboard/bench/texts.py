"""The text that prompts are made of."""

from typing import Any

_WRAPPED_PROSE = """\
The harbour town woke slowly in winter. Fishing boats waited behind the stone wall until the fog lifted, and
the baker on the corner sold most of his bread before anyone could see across the street. Children walked to
school along the canal, counting the herons that stood in the shallow water. By nine the market was open,
with crates of apples, leeks, smoked eel and yellow cheese stacked under canvas roofs.

A river changes its course over centuries. Fast water cuts into the outer bank of every bend, while sand and
gravel settle on the inner side, where the current is weak. Each loop grows wider until a flood breaks
through its narrow neck. What remains is a curved lake, which fills with reeds, turns into marsh, and finally
becomes a meadow. Farmers value such ground because the soil is deep and holds moisture through dry summers.

To make a simple soup, warm some oil in a heavy pot and add two chopped onions with a pinch of salt. Stir
them gently for ten minutes, then put in carrots, celery, garlic and a cup of red lentils. Cover everything
with stock and let it simmer until the vegetables are soft. Lemon juice brightens the flavour, and a spoonful
of yogurt makes it richer. Leftovers keep for three days in a cold place and often taste better.

Early clocks had no minute hand, since they drifted too far in a day for one to be useful. The pendulum
changed that. Its swing depends mainly on its length, so a careful maker could adjust the rate by turning a
small screw beneath the weight. Heat remained a problem, because metal rods expand. Later designs combined
brass and steel so that one error cancelled the other. At sea, where decks roll constantly, navigators needed
springs instead, and an accurate watch allowed them to calculate longitude.

Honey bees share news by dancing. A worker that has found flowers returns to the dark hive and runs in a
figure of eight, shaking her body during the straight part. The angle tells her sisters which direction to
fly, relative to the sun, and the duration suggests the distance. When a colony becomes crowded, scouts
inspect hollow trees and advertise their favourites in the same manner. Agreement may take several days, but
the swarm usually chooses well.

The library committee met on Tuesday evening to discuss the leaking roof. Three builders had submitted
estimates, and the cheapest could not begin before autumn. Several members worried about the map collection
upstairs, which includes drawings of the original railway. After a long debate they voted to move the fragile
items into the basement of the museum, borrow money from the reserve fund, and organise a concert to repay
it. The secretary promised to write to every household.

A computer keeps recently used data close to the processor, because main memory is comparatively slow.
Programs that read numbers in order benefit most, as the hardware predicts what they will request next and
fetches it ahead of time. Jumping around a large table defeats this trick. Engineers therefore measure before
they optimise: an elegant algorithm can lose to a plain loop when the input is small. Good tools reveal where
the seconds actually go, and the answer is frequently a surprise.

We left the cabin at dawn and followed a forest track toward the pass. Snow still lay in the gullies, hard
enough to bear our boots. Above the last pines the wind grew fierce, so we sheltered behind a boulder, drank
tea and studied the clouds. My companion wanted to continue; I pointed at the black line spreading from the
west. We turned back reluctantly. An hour later thunder rolled over the ridge, and hail rattled on the tin
porch while our socks dried beside the stove.

Glass begins as sand, soda and lime, melted together in a furnace hotter than lava. The craftsman gathers a
glowing lump on an iron pipe, blows a bubble, and keeps it spinning so that gravity cannot pull it out of
shape. Copper gives green or turquoise, cobalt gives blue, and a trace of gold produces ruby. Finished pieces
must cool gradually overnight. Otherwise hidden stress stays inside them, and a vase may crack weeks
afterwards on a quiet shelf.

Learning an instrument rewards patience more than talent. Short daily sessions beat a single exhausting
weekend, partly because the brain consolidates new movements during sleep. Teachers recommend isolating a
difficult phrase, playing it very softly at half speed, and raising the tempo only when mistakes disappear.
Recording yourself is uncomfortable but honest. Joining a band or choir adds another skill, which is listening
to other people while keeping your own rhythm steady.

Prices carry information between strangers. When frost damages the coffee harvest, buyers thousands of miles
away cut their orders without knowing why, and growers elsewhere plant additional fields. The signal is not
perfect. It ignores costs that fall on neighbours, such as smoke or noise, and it can swing wildly when
traders panic. Governments respond with taxes, insurance and public warehouses, each of which solves some
difficulties and creates others.

Astronomers discover distant planets mostly by watching stars grow dim. If an orbit happens to be aligned
with our telescopes, the planet blocks a tiny fraction of the light at regular intervals. The depth of that
shadow reveals its size, while a faint wobble in the star betrays its mass. Together these yield a density,
which separates rocky worlds from balls of gas. Certain molecules absorb particular colours, so even an
atmosphere leaves evidence.

Our old dog disliked the new kitten for exactly one week. He sighed whenever she entered the kitchen, guarded
his blanket, and carried his favourite toy into the garden. Then came a stormy night when the power failed.
In the morning we found them asleep together under the piano, her head resting on his paw. Since then they
have been partners in crime: she knocks biscuits off the counter, and he destroys the proof.
"""
PROSE = "\n\n".join(" ".join(paragraph.split()) for paragraph in _WRAPPED_PROSE.split("\n\n"))

EDIT_PASSAGE = """\
def summarise_orders(orders, tax_rate=0.2):
    subtotal = 0.0
    shipping = 0.0
    customers = set()
    skipped = []
    for order in orders:
        if order["status"] == "cancelled":
            skipped.append(order["id"])
            continue
        customers.add(order["customer"])
        for item in order["items"]:
            price = item["unit_price"] * item["quantity"]
            if item.get("discount"):
                price -= price * item["discount"]
            subtotal += price
        if order["weight"] > 20:
            shipping += 12.5
        else:
            shipping += 4.0
    tax = round(subtotal * tax_rate, 2)
    return {
        "customers": len(customers),
        "skipped": skipped,
        "orders": len(orders) - len(skipped),
        "subtotal": round(subtotal, 2),
        "shipping": shipping,
        "tax": tax,
        "total": round(subtotal + shipping + tax, 2),
    }"""

EDIT_REQUEST = f"""\
```python
{EDIT_PASSAGE}
```

Rewrite this function with the default tax_rate changed to 0.25. Keep all other lines the same."""

EXTRACT_REQUEST = """\
Extract the booking as JSON.

Thank you for choosing the Harbour View Hotel in Lisbon. Your booking, reference HV4821, is for a double room
for 2 guests. You arrive on 14 March and stay for 3 nights. The total price is 420 euros, and breakfast is
included. Reception is open all day, and the airport bus stops across the street."""


def _object(**properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


EXTRACT_SCHEMA = _object(
    hotel_name={"type": "string"},
    city={"type": "string"},
    booking_reference={"type": "string"},
    room_type={"enum": ["single", "double", "suite"]},
    number_of_guests={"type": "integer"},
    number_of_nights={"type": "integer"},
    total_price_euros={"type": "integer"},
    breakfast_included={"type": "boolean"},
)

WARM_UP_SCHEMA = _object(answer={"type": "boolean"})

# Long free strings leave the grammar little to force, and it cannot end within the tokens asked for.
STORY_REQUEST = "Write a long story about a lighthouse keeper."
STORY_SCHEMA = _object(
    paragraphs={"type": "array", "minItems": 8, "items": {"type": "string", "minLength": 200}}
)

QUESTIONS = (
    "Write a story about a fox who opens a bookshop.",
    "Explain in detail why the seasons change.",
    "Plan a relaxed weekend in a mountain village for me.",
    "Describe how a city might look in two hundred years.",
    "Compare travelling by train with travelling by plane.",
    "Give me thorough advice on starting a vegetable garden.",
    "Draft a long letter to a friend who has moved abroad.",
    "Discuss what makes a good teacher, with examples.",
)
